"""What `fit` would make of some arguments, without running it."""

import tempfile
from typing import Any

import yaml

from lightning_ood.callbacks import OODTracker
from lightning_ood.callbacks.probing import ProbeSettings
from lightning_ood.catalogue import get_benchmark
from lightning_ood.cli.fit import checked_arguments, is_gapx
from lightning_ood.cli.fit_command import FitCommand, for_its_task
from lightning_ood.cli.lightning import Command
from lightning_ood.cli.messages import plain_exits
from lightning_ood.cli.paraphrase import parsing
from lightning_ood.experiments.ood_training import OODTraining
from lightning_ood.libraries import quiet_lightning
from lightning_ood.paraphrase.callbacks import TransferTracker
from lightning_ood.paraphrase.fitting import gapx_recipe

# A recipe leaves out devices and logging, and a login node has none of the devices.
_ANYWHERE = {
    "accelerator": "cpu",
    "devices": 1,
    "num_nodes": 1,
    "strategy": "auto",
    "logger": "false",
    "plugins": "lightning_fabric.plugins.environments.LightningEnvironment",  # Not SLURM's, in an allocation.
}


class _Parsing(Command):
    def before_instantiate_classes(self) -> None:
        self.check_data()

    def instantiate_classes(self) -> None:
        """Only what checks its settings without loading anything."""
        for key, kind in {"ood": OODTracker, "probe": ProbeSettings, "track": TransferTracker}.items():
            if key in self.options:
                kind(**self.options[key].as_dict())
        if not self.pairs and isinstance(name := self.options.data.get("init_args.benchmark"), str):
            get_benchmark(name)

    def _run_subcommand(self, subcommand: str) -> None:
        self.settings = yaml.safe_load(self._parser(subcommand).dump(self.options, skip_none=False))


class _Loading(FitCommand):
    def fit(self, **arguments: Any) -> None:
        """Nothing is trained."""


class FitInspector:
    def settings(self, arguments: list[str]) -> dict[str, Any]:
        args, configs = checked_arguments(arguments)
        with quiet_lightning():
            if is_gapx(configs):
                return parsing.parsed("fit", args, "").config
            args, _, pairs = for_its_task(args, configs)
            return dict(_Parsing("fit", args, "", pairs).settings)

    def recipe(self, arguments: list[str], probes: bool) -> dict[str, Any]:
        args, configs = checked_arguments([*arguments, *(f"--trainer.{key}={to}" for key, to in _ANYWHERE.items())])
        with quiet_lightning(), plain_exits(), tempfile.TemporaryDirectory() as folder:
            if is_gapx(configs):
                job = parsing.job_of("fit", args, "")
                recipe, precision = gapx_recipe(job, job.config["c"]), job.config["trainer"]["precision"]
            else:
                command = _Loading(*for_its_task([*args, f"--run_dir={folder}"], configs))
                recipe, precision = command.training.recipe(), command.options.trainer.precision
                if probes and isinstance(command.training, OODTraining):
                    command.training.probes()
        if str(precision) in ("16", "16-mixed"):  # Lightning has replaced it, since it is for GPUs.
            recipe["trainer"]["precision"] = "16-mixed"
        return recipe
