"""`lightning fit`."""

from lightning_ood.cli.configs import with_config_paths
from lightning_ood.errors import UserError


def run(args: list[str]) -> int:
    if not args:
        raise UserError("Name a config, as in `lightning fit --config quickstart`. `lightning --help` lists them.")
    args, configs = with_config_paths(args)  # Before the slow imports, so that a misspelt name shows at once.
    from lightning_ood.cli.fit_command import FitCommand

    FitCommand(args, configs)
    return 0
