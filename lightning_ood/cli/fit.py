"""`lightning fit`."""

import re
from pathlib import Path

from lightning_ood.cli.configs import is_overlay, named_run, peek, with_config_paths
from lightning_ood.errors import UserError


def run(args: list[str]) -> int:
    if not args or not args[0].startswith("-"):
        example = args[0] if args else "quickstart"
        raise UserError(f"Name a config, as in `lightning fit --config {example}`. `lightning --help` lists them.")
    args = _with_data_prefix(args)
    args, configs = with_config_paths(args)  # Before the slow imports, so that a misspelt name shows at once.
    if configs and is_overlay(configs[0]):
        name = configs[0].stem
        raise UserError(f"{name} is an overlay. Put it after a benchmark's config: --config sst2 --config {name}.")
    if peek(args, "--ckpt_path") and (continued := named_run(args, configs)):
        args.append(f"--run_dir={continued.path}")
    from lightning_ood.cli.fit_command import FitCommand

    FitCommand(args, _run_name(configs))
    return 0


def _with_data_prefix(args: list[str]) -> list[str]:
    """The options for reading files also go by the names that they have in the other commands and in messages."""
    return [re.sub(r"^--(?=(text_column|label_column|sheet|encoding|format)(=|$))", "--data.", arg) for arg in args]


def _run_name(configs: list[Path]) -> str | None:
    """The first config's name with the shipped overlays', such as `sst2+cpu`. A run's `config.yaml` names nothing."""
    if not configs or configs[0].stem == "config":
        return None
    return "+".join([configs[0].stem, *(path.stem for path in configs if is_overlay(path))])
