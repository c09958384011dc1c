"""`lightning test`."""

from lightning_ood.cli.checkpoint_command import run_on_checkpoint


def run(args: list[str]) -> int:
    return run_on_checkpoint("test", args)
