"""Finding out the settings and the recipe that `fit` would use, without running it. Sweeps plan with this."""

import tempfile
from typing import Any

import yaml

from lightning_ood.callbacks import OODTracker
from lightning_ood.callbacks.probing import ProbeSettings
from lightning_ood.callbacks.transfer import TransferTracker
from lightning_ood.catalogue import get_benchmark
from lightning_ood.cli import gapx
from lightning_ood.cli.fit import checked_arguments, is_gapx
from lightning_ood.cli.lightning import Command, FitCommand, resolve_configs
from lightning_ood.experiments.ood_training import OODTraining
from lightning_ood.libraries import quiet_lightning
from lightning_ood.paraphrase.training import gapx_recipe
from lightning_ood.training.hardware import explaining_lightning_errors

# A cluster's login node lacks the devices that a config asks for. Neither devices nor logging are in a recipe.
_ON_ONE_CPU = {
    "accelerator": "cpu",
    "devices": 1,
    "num_nodes": 1,
    "strategy": "auto",
    "logger": "false",
    "plugins": "lightning_fabric.plugins.environments.LightningEnvironment",  # Not SLURM's, in an allocation.
}


class _ParseOnly(Command):
    def before_instantiate_classes(self) -> None:
        self.check_data()

    def instantiate_classes(self) -> None:
        """Build only the objects that check their settings without loading data or models."""
        for key, kind in {"ood": OODTracker, "probe": ProbeSettings, "track": TransferTracker}.items():
            if key in self.options:
                kind(**self.options[key].as_dict())
        if not self.pairs and isinstance(name := self.options.data.get("init_args.benchmark"), str):
            get_benchmark(name)
        self.settings = yaml.safe_load(self.command_parser.dump(self.options, skip_none=False))
        self.subcommand = None  # So that LightningCLI runs nothing.


class _LoadOnly(FitCommand):
    def fit(self, **arguments: Any) -> None:
        """Do not train."""


def settings_of(arguments: list[str]) -> dict[str, Any]:
    """Return the `config.yaml` that `fit` would write. Nothing is loaded."""
    args, configs = checked_arguments(arguments)
    with quiet_lightning():
        if is_gapx(configs):
            return gapx.parse_job("fit", args, "").config
        args, _, pairs = resolve_configs(args, configs)
        return dict(_ParseOnly("fit", args, "", pairs).settings)


def recipe_of(arguments: list[str], probes: bool) -> dict[str, Any]:
    """Return the recipe that `fit` would record. This loads the data, the models and, if asked, the `probes`."""
    args, configs = checked_arguments([*arguments, *(f"--trainer.{key}={to}" for key, to in _ON_ONE_CPU.items())])
    with quiet_lightning(), explaining_lightning_errors(), tempfile.TemporaryDirectory() as folder:
        if is_gapx(configs):
            job = gapx.parse_job("fit", args, "")
            recipe, precision = gapx_recipe(job), job.config["trainer"]["precision"]
        else:
            command = _LoadOnly(*resolve_configs([*args, f"--run_dir={folder}"], configs))
            recipe, precision = command.training.recipe(), command.options.trainer.precision
            if probes and isinstance(command.training, OODTraining):
                command.training.probes()
    if str(precision) in ("16", "16-mixed"):  # Lightning has replaced it, since it is for GPUs.
        recipe["trainer"]["precision"] = "16-mixed"
    return recipe
