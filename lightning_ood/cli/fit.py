"""`lightning fit`."""

from lightning_ood.cli.configs import (
    PAIRS,
    is_overlay,
    named_run,
    peek,
    read_yaml,
    run_name,
    with_config_paths,
    with_data_prefix,
)
from lightning_ood.errors import UserError


def run(args: list[str]) -> int:
    if not args or not args[0].startswith("-"):
        example = args[0] if args else "quickstart"
        raise UserError(f"Name a config, as in `lightning fit --config {example}`. `lightning --help` lists them.")
    args = with_data_prefix(args)
    _, configs = with_config_paths(args)  # Before the slow imports, so that a misspelt name shows at once.
    if configs and is_overlay(configs[0]):
        name = configs[0].stem
        raise UserError(f"{name} is an overlay. Put it after a benchmark's config: --config sst2 --config {name}.")
    if peek(args, "--ckpt_path") and (continued := named_run(args, configs)):
        args.append(f"--run_dir={continued.path}")
    if configs and configs[0].is_file() and "generator" in read_yaml(configs[0]):
        from lightning_ood.cli.paraphrase import fit

        return fit.run(args)
    from lightning_ood.cli.fit_command import FitCommand
    from lightning_ood.cli.lightning import trains_on_pairs

    pairs = trains_on_pairs(args, configs)
    args, configs = with_config_paths(args, PAIRS * pairs)
    FitCommand(args, run_name(configs), pairs)
    return 0
