"""`lightning fit`, up to the point where it needs the slow imports."""

from pathlib import Path

from lightning_ood.cli.configs import config_paths, is_overlay, read_yaml, with_continued_run, with_data_prefix
from lightning_ood.errors import UserError


def fit(args: list[str]) -> int:
    args, configs = checked_arguments(args)  # Before the slow imports, so that a misspelt name shows at once.
    args = with_continued_run(args, configs)
    if is_gapx(configs):
        from lightning_ood.cli import gapx

        return gapx.fit(args)
    from lightning_ood.cli.lightning import FitCommand, resolve_configs

    FitCommand(*resolve_configs(args, configs))
    return 0


def checked_arguments(args: list[str]) -> tuple[list[str], list[Path]]:
    """Refuse arguments that start from no config. Return them under their full names, and the configs' paths."""
    if not args or not args[0].startswith("-"):
        example = args[0] if args else "quickstart"
        raise UserError(f"Name a config, as in `lightning fit --config {example}`. `lightning --help` lists them.")
    args = with_data_prefix(args)
    configs = config_paths(args)
    if configs and is_overlay(configs[0]):
        name = configs[0].stem
        raise UserError(f"{name} is an overlay. Put it after a benchmark's config: --config sst2 --config {name}.")
    return args, configs


def is_gapx(configs: list[Path]) -> bool:
    """Return whether the configs are for `paraphrase fit`, which trains several models."""
    return bool(configs) and configs[0].is_file() and "generator" in read_yaml(configs[0])
