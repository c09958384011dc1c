"""The LightningCLI of `fit`: it gives the Trainer a run directory, with its checkpoints and loggers."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer

from lightning_ood.cli.lightning import Command
from lightning_ood.experiments.training import Training


class FitCommand(Command):
    def __init__(self, args: list[str], configs: list[Path]) -> None:
        self.configs = configs
        with ExitStack() as self.resources:
            super().__init__("fit", args)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options, seed = self.options, self.options.seed_everything
        self.training = Training(
            self.model,
            self.datamodule,
            self.config_init.fit.ood,
            name=self.configs[0].stem if self.configs else self.datamodule.benchmark.name,
            seed=None if seed is False else seed,
            resources=self.resources,
        )
        return self.training.prepare(self.trainer_settings(), options.run_dir, options.ckpt_path)

    def fit(self, **arguments: Any) -> None:
        config = self.options.clone()
        config.run_dir = config.ckpt_path = None  # So that the saved config starts a new run, anywhere.
        self.training.start(self._parser("fit").dump(config, skip_none=False))
