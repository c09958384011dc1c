"""`lightning fit`."""

from lightning_ood.cli.configs import is_overlay, with_config_paths
from lightning_ood.errors import UserError


def run(args: list[str]) -> int:
    if not args:
        raise UserError("Name a config, as in `lightning fit --config quickstart`. `lightning --help` lists them.")
    args, configs = with_config_paths(args)  # Before the slow imports, so that a misspelt name shows at once.
    if configs and is_overlay(configs[0].resolve()):
        name = configs[0].stem
        raise UserError(f"{name} is an overlay. Put it after a benchmark's config: --config sst2 --config {name}.")
    from lightning_ood.cli.fit_command import FitCommand

    FitCommand(args, configs)
    return 0
