"""LightningCLI, as `fit`, `validate` and `test` share it.

Lightning must be imported before transformers. Otherwise `typing`'s cache turns the Trainer's `int | float` around,
and `--trainer.limit_train_batches=1` is read as 1.0, which means every batch.
"""

import sys
from argparse import RawDescriptionHelpFormatter
from typing import Any, NoReturn

from jsonargparse import DefaultHelpFormatter
from pytorch_lightning.callbacks import ProgressBar, TQDMProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from lightning_ood.callbacks import OODTracker
from lightning_ood.callbacks.probing import ProbeSettings
from lightning_ood.cli.messages import parser_error, plain_exits
from lightning_ood.cli.quiet import quieten_libraries
from lightning_ood.data import BenchmarkData
from lightning_ood.encoding.pretrained import load_config
from lightning_ood.errors import UserError
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.modules.base import TextModule
from lightning_ood.report.settings import ReportSettings


class _HelpFormatter(DefaultHelpFormatter, RawDescriptionHelpFormatter):
    """Keeps the line breaks of a command's description."""


class _Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation that works today would stop working when a later release adds an option.
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        raise parser_error(message) from ex


class Command(LightningCLI):
    """The stock Trainer with any of our modules, and the `ood`, `probe`, `guard`, `report` and `run_dir` keys."""

    model: TextModule
    datamodule: BenchmarkData

    def __init__(self, command: str, args: list[str], about: str) -> None:
        quieten_libraries()
        self.command = command
        help_page = {"description": about, "usage": f"lightning {command} [options]"}
        with plain_exits():
            super().__init__(
                TextModule,
                BenchmarkData,
                subclass_mode_model=True,
                subclass_mode_data=True,
                save_config_callback=None,
                auto_configure_optimizers=False,
                seed_everything_default=0,
                trainer_defaults={"enable_model_summary": False, "num_sanity_val_steps": 0},
                parser_class=_Parser,
                parser_kwargs={"prog": "lightning", "formatter_class": _HelpFormatter, command: help_page},
                args=[command, "--model=lightning_ood.modules.Classifier", *args],
            )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self.command: super().subcommands()[self.command]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--run_dir", type=str | None, help="The run's folder.")
        parser.add_class_arguments(OODTracker, "ood")
        parser.add_class_arguments(ProbeSettings, "probe")
        parser.add_class_arguments(GuardSettings, "guard")
        parser.add_class_arguments(ReportSettings, "report")
        parser.link_arguments("data.classes", "model.init_args.classes", apply_on="instantiate")

    @property
    def options(self) -> Any:
        return self.config[self.command]

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint's settings silently override the config and the command line."""

    def before_instantiate_classes(self) -> None:
        if not self.options.get("data"):
            raise UserError("No data is named. Start from a benchmark's config, such as --config sst2.")
        if backbone := self.options.model.get("init_args.backbone"):
            load_config(backbone)  # An unknown model should not have to wait for the data to download.

    def trainer_settings(self) -> dict[str, Any]:
        """Those of the config, with a progress bar that also shows in a log file."""
        settings = self.config_init[self.command].trainer
        given = settings.callbacks or []
        callbacks = list(given) if isinstance(given, list) else [given]
        if settings.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
            callbacks.append(TQDMProgressBar(refresh_rate=1 if sys.stdout.isatty() else 10))
        return {**settings, "callbacks": callbacks}
