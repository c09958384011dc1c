"""LightningCLI, as `fit`, `validate` and `test` share it."""

import sys
from argparse import RawDescriptionHelpFormatter
from contextlib import suppress
from functools import reduce
from operator import or_
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn, get_args

from jsonargparse import DefaultHelpFormatter
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar, TQDMProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from lightning_ood import modules
from lightning_ood.callbacks import OODTracker
from lightning_ood.callbacks.probing import ProbeSettings
from lightning_ood.cli.configs import peek, read_yaml, with_config_paths
from lightning_ood.cli.messages import parser_error, plain_exits
from lightning_ood.data.text import TextData
from lightning_ood.encoders.pretrained import load_config
from lightning_ood.errors import UserError
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.libraries import quieten_libraries
from lightning_ood.modules.base import TextModule
from lightning_ood.paraphrase.callbacks import TransferTracker
from lightning_ood.paraphrase.data import PairData
from lightning_ood.paraphrase.modules import PairModule
from lightning_ood.report.settings import ReportSettings
from lightning_ood.training.hardware import device_settings
from lightning_ood.training.run import CHECKPOINT_MINUTES

# `device_settings` says what no number of devices or nodes means.
TRAINER_DEFAULTS = {"enable_model_summary": False, "num_sanity_val_steps": 0, "devices": None, "num_nodes": None}


def _try_whole_numbers_first() -> None:
    """Otherwise `--trainer.limit_train_batches=1` can be read as 1.0, which means every batch.

    The parser takes the first type of a union that fits. `typing` caches unions whatever their order, so any library
    that is imported before Lightning can turn the Trainer's `Union[int, float]` around.
    """
    hints = Trainer.__init__.__annotations__
    for name, hint in hints.items():
        if {int, float} <= set(kinds := get_args(hint)):
            hints[name] = reduce(or_, kinds, int)


_try_whole_numbers_first()


class HelpFormatter(DefaultHelpFormatter, RawDescriptionHelpFormatter):
    """Keeps the line breaks of a command's description."""


class Parser(LightningArgumentParser):
    pairs = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation that works today would stop working when a later release adds an option.
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        raise parser_error(message, self.pairs) from ex


class PairParser(Parser):
    pairs = True


class Command(LightningCLI):
    """The stock Trainer with one of our modules, the sections of its task, and the `report` and `run_dir` keys."""

    def __init__(self, command: str, args: list[str], about: str, pairs: bool) -> None:
        quieten_libraries()
        self.command = command
        self.pairs = pairs
        help_page = {"description": about, "usage": f"lightning {command} [options]"}
        with plain_exits():
            super().__init__(
                PairModule if pairs else TextModule,
                PairData if pairs else TextData,
                subclass_mode_model=True,
                subclass_mode_data=not pairs,
                save_config_callback=None,
                auto_configure_optimizers=False,
                seed_everything_default=0,
                trainer_defaults=TRAINER_DEFAULTS,
                parser_class=PairParser if pairs else Parser,
                parser_kwargs={"prog": "lightning", "formatter_class": HelpFormatter, command: help_page},
                args=[command, *([] if pairs else _default_classes(args)), *args],
            )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self.command: super().subcommands()[self.command]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_run_options(parser)
        parser.add_class_arguments(ReportSettings, "report")
        if self.pairs:
            parser.add_class_arguments(TransferTracker, "track")
            parser.link_arguments("data.vocabulary", "model.init_args.vocabulary", apply_on="instantiate")
            return
        parser.add_argument("--weights_from", type=str | None, help="A finished run that was trained alike.")
        parser.add_class_arguments(OODTracker, "ood")
        parser.add_class_arguments(ProbeSettings, "probe")
        parser.add_class_arguments(GuardSettings, "guard")
        parser.link_arguments("data.classes", "model.init_args.classes", apply_on="instantiate")

    @property
    def options(self) -> Any:
        return self.config[self.command]

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint's settings silently override the config and the command line."""

    def check_data(self) -> None:
        if not self.options.get("data"):
            raise UserError("No data is named. Start from a benchmark's config, such as --config sst2.")

    def before_instantiate_classes(self) -> None:
        self.check_data()
        if backbone := self.options.model.get("init_args.backbone"):
            load_config(backbone)  # An unknown model should not have to wait for the data to download.


def _default_classes(args: list[str]) -> list[str]:
    """Return arguments that go before the user's, so that a config need not name the usual model and data classes."""
    configs = with_config_paths(args)[1]
    names_data = any(arg.startswith("--data") for arg in args)
    names_data |= any(not path.is_file() or "data" in read_yaml(path) for path in configs)  # A pipe is read only once.
    model = "--model=lightning_ood.modules.Classifier"
    return [model, "--data=lightning_ood.data.BenchmarkData"] if names_data else [model]


def add_run_options(parser: LightningArgumentParser) -> None:
    parser.add_argument("--run_dir", type=str | None, help="The run's folder.")
    parser.add_argument(
        "--checkpoint_minutes",
        type=float,
        default=CHECKPOINT_MINUTES,
        help="How often last.ckpt is written within an epoch.",
    )


def trainer_settings(settings: Any) -> dict[str, Any]:
    """Those of a config, with a number of devices, and a progress bar that also shows in a log file."""
    given = settings.callbacks or []
    callbacks = list(given) if isinstance(given, list) else [given]
    if settings.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(TQDMProgressBar(refresh_rate=1 if sys.stdout.isatty() else 10))
    return {**settings, **device_settings(settings), "callbacks": callbacks}


def trains_on_pairs(args: list[str], configs: list[Path]) -> bool:
    """Whether the last model that is named is one of sentence pairs, whose runs have other options."""
    models = [read_yaml(path).get("model") for path in configs if path.is_file()]
    named = [model.get("class_path") if isinstance(model, dict) else model for model in models]
    named += [peek(args, flag) for flag in ("--model", "--model.class_path", "--model.help")]
    name = str(next(filter(None, reversed(named)), ""))
    with suppress(ImportError, AttributeError, ValueError, TypeError):  # The parser will say what is wrong.
        return issubclass(getattr(modules, name, None) or resolve_name(name), PairModule)
    return False
