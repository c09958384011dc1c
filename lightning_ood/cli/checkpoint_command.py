"""The LightningCLI of `validate` and `test`, which read a checkpoint and write nothing."""

from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint

from lightning_ood.cli.configs import named_run, peek, with_config_paths
from lightning_ood.cli.lightning import Command, trainer_settings, trains_on_pairs
from lightning_ood.errors import UserError
from lightning_ood.modules.base import read_matching_checkpoint
from lightning_ood.training.hardware import make_trainer

_ABOUT = """\
Print the classification metrics of a run's checkpoint: lightning {command} --run_dir RUN [--ckpt_path last]
The default is the best checkpoint. The run's config.yaml applies first, then any other options."""


def run_on_checkpoint(command: str, args: list[str]) -> int:
    args, configs = with_config_paths(args)
    if not any(arg in ("-h", "--help") or ".help" in arg for arg in args):
        run, name = named_run(args, configs), peek(args, "--ckpt_path") or "best"
        if run is None and name in ("best", "last"):
            raise UserError(f"Name a trained run, as in: lightning {command} --run_dir runs/sst2/seed-0")
        checkpoint = run.checkpoint(name) if run and name in ("best", "last") else Path(name)
        if not checkpoint.is_file():
            raise UserError(f"There is no checkpoint {checkpoint}. Check --run_dir and --ckpt_path.")
        args = [*args, f"--ckpt_path={checkpoint}"]
        if run and run.config.is_file():
            recipe = run.read_recipe()
            models = [f"--model.{key}={recipe[key]['location']}" for key in ("backbone", "classifier") if key in recipe]
            args = [f"--config={run.config}", *models, *args]
            configs.insert(0, run.config)
    _CheckpointCommand(command, args, _ABOUT.format(command=command), trains_on_pairs(args, configs))
    return 0


class _CheckpointCommand(Command):
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        read_matching_checkpoint(self.model, Path(self.options.ckpt_path))
        settings = trainer_settings(self.config_init[self.command].trainer)
        settings["callbacks"] = [each for each in settings["callbacks"] if not isinstance(each, Checkpoint)]
        settings.update(logger=settings["logger"] or False, enable_checkpointing=False)
        return make_trainer(settings)
