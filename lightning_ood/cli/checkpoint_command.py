"""The LightningCLI of `validate` and `test`, which read a checkpoint and write nothing."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint

from lightning_ood.cli.configs import with_config_paths
from lightning_ood.cli.lightning import Command
from lightning_ood.errors import UserError
from lightning_ood.experiments.training import build_trainer
from lightning_ood.modules.base import check_fits
from lightning_ood.runs.directory import Run


def run_on_checkpoint(command: str, args: list[str]) -> int:
    """The run is `--run_dir`, or the one that holds the checkpoint or the config. It supplies what is not given."""
    args, configs = with_config_paths(args)
    peek = ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument("--run_dir", type=Path)
    peek.add_argument("--ckpt_path", default="best")
    given, _ = peek.parse_known_args(args)
    by_name = given.ckpt_path in ("best", "last")
    folder = given.run_dir or (
        (configs[0].parent if configs else None) if by_name else Path(given.ckpt_path).parent.parent
    )
    run = Run(folder or Path())
    checkpoint = run.checkpoint(given.ckpt_path) if by_name else Path(given.ckpt_path)
    if (
        not any(arg in ("-h", "--help") or arg.startswith("--print_config") for arg in args)
        and not checkpoint.is_file()
    ):
        raise UserError(
            f"There is no checkpoint {checkpoint}. Name a trained run with --run_dir, or a file with --ckpt_path."
        )
    own_config = [f"--config={run.config}"] if not configs and run.config.is_file() else []
    _CheckpointCommand(command, [*own_config, *args, f"--ckpt_path={checkpoint}"])
    return 0


class _CheckpointCommand(Command):
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        check_fits(self.model, Path(self.options.ckpt_path))
        settings = self.trainer_settings()
        settings["callbacks"] = [each for each in settings["callbacks"] if not isinstance(each, Checkpoint)]
        return build_trainer(settings | {"logger": settings["logger"] or False, "enable_checkpointing": False})
