"""The commands that LightningCLI parses: `fit`, `validate` and `test`. `predict.py` builds on them."""

import re
import sys
from argparse import RawDescriptionHelpFormatter
from contextlib import ExitStack, suppress
from functools import partial, reduce
from operator import or_
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn, get_args

from jsonargparse import ActionConfigFile, DefaultHelpFormatter, Namespace
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import Checkpoint, ProgressBar, TQDMProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from lightning_ood import modules
from lightning_ood.callbacks import OODTracker
from lightning_ood.callbacks.probing import ProbeSettings
from lightning_ood.callbacks.tracking import DEFAULT_DETECTORS
from lightning_ood.callbacks.transfer import TransferTracker
from lightning_ood.cli.configs import PAIRS, config_paths, early_options, find_config, named_run, read_yaml, run_name
from lightning_ood.cli.repeats import with_files_joined
from lightning_ood.data.pairs import PairData
from lightning_ood.data.text import TextData
from lightning_ood.encoders.pretrained import load_config
from lightning_ood.errors import UserError
from lightning_ood.experiments.ood_training import OODTraining, chosen_training
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.libraries import IgnoresCheckpointSettings, quieten_libraries
from lightning_ood.modules import Classifier
from lightning_ood.modules.base import TextModule, read_matching_checkpoint
from lightning_ood.modules.pairs import PairModule
from lightning_ood.paraphrase.training import PairTraining
from lightning_ood.report.page import ReportSettings
from lightning_ood.runs.directory import Run
from lightning_ood.training.hardware import (
    checking_settings,
    device_settings,
    explaining_lightning_errors,
    make_trainer,
)
from lightning_ood.training.run import CHECKPOINT_MINUTES, Training

# The lines in which jsonargparse lists each member of a union type that a value did not fit.
_UNION_DETAILS = re.compile(
    r"(- )?(Does not validate against|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Expected a path but)"
)
_WHERE_TO_LOOK = """\
`lightning fit --help` starts with the common options, and lists the Trainer's. `--model.help Classifier` lists the
model's, and `--data.help BenchmarkData` the data's. Your own files need --config custom: see `--data.help CustomData`.
A cap is --data.caps.train 100, and an OOD file --data.ood.NAME FILE."""

_OTHER_LIGHTNING = """\
This command's Trainer is that of `pytorch_lightning`. In a class_path, and in your own class's imports, write
pytorch_lightning for lightning.pytorch, and lightning_fabric for lightning.fabric. The classes are the same."""

# They go before the user's arguments, so that a config need not name them.
_USUAL_CLASSES = ["--model=lightning_ood.modules.Classifier", "--data=lightning_ood.data.BenchmarkData"]

# `device_settings` says what no number of devices or nodes means.
TRAINER_DEFAULTS = {"enable_model_summary": False, "num_sanity_val_steps": 0, "devices": None, "num_nodes": None}


def _try_whole_numbers_first() -> None:
    """Keep `--trainer.limit_train_batches=1` from being read as 1.0, which means every batch.

    The parser takes the first type of a union that fits. `typing` caches unions whatever their order, so any library
    that is imported before Lightning can turn the Trainer's `Union[int, float]` around.
    """
    hints = Trainer.__init__.__annotations__
    for name, hint in hints.items():
        if {int, float} <= set(kinds := get_args(hint)):
            hints[name] = reduce(or_, kinds, int)


_try_whole_numbers_first()


class _ConfiguredTracker(OODTracker):
    __doc__ = OODTracker.__doc__

    def __init__(
        self,
        detectors: list[str | dict[str, Any]] | str = list(DEFAULT_DETECTORS),  # noqa: B006
        track_size: int | None = None,
        track_train_size: int | None = None,
        track_every_n_steps: int | None = None,
    ) -> None:
        # A config can give only these, and its `class_path`s must stay as they are written.
        super().__init__(detectors, track_size, track_train_size, track_every_n_steps)


class HelpFormatter(DefaultHelpFormatter, RawDescriptionHelpFormatter):
    """Keeps the line breaks of a command's description."""


class _NamedConfig(ActionConfigFile):
    """Lets `--config` take the name of a shipped config, as well as a path."""

    def __call__(self, parser: Any, options: Any, name: Any, flag: str | None = None) -> None:
        super().__call__(parser, options, str(find_config(name, parser.config_prefix)), flag)


class Parser(LightningArgumentParser):
    hint = _WHERE_TO_LOOK
    config_prefix = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["allow_abbrev"] = False  # A later release's options could make an abbreviation ambiguous.
        super().__init__(*args, **kwargs)
        for usual in ("config", ActionConfigFile):  # The two ways to declare `--config`.
            self.register("action", usual, _NamedConfig)

    def parse_args(self, args: Any = None, *more: Any, **settings: Any) -> Namespace:  # type: ignore[override]
        return super().parse_args(args and with_files_joined(args), *more, **settings)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        lines = dict.fromkeys(line.strip() for line in message.splitlines())
        kept = [line for line in lines if line and not _UNION_DETAILS.match(line)]
        hint = _OTHER_LIGHTNING if re.search(r"\blightning\.(pytorch|fabric)", message) else self.hint
        raise UserError("\n  ".join(kept) + f"\n{hint}") from ex


class PairParser(Parser):
    hint = "The same command with --help lists the options for sentence pairs."
    config_prefix = PAIRS


class Command(IgnoresCheckpointSettings, LightningCLI):
    """A LightningCLI with the stock Trainer, one of our modules, and the config sections that its task needs."""

    def __init__(self, command: str, args: list[str], about: str, pairs: bool) -> None:
        quieten_libraries()
        self.command = command
        self.pairs = pairs
        help_page = {"description": about, "usage": f"lightning {command} [options]"}
        with explaining_lightning_errors():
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
                args=[command, *([] if pairs else _USUAL_CLASSES), *args],
            )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self.command: super().subcommands()[self.command]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.command_parser = parser
        add_run_options(parser)
        parser.add_class_arguments(ReportSettings, "report")
        if self.pairs:
            parser.add_class_arguments(TransferTracker, "track")
            parser.link_arguments("data.vocabulary", "model.init_args.vocabulary", apply_on="instantiate")
            return
        parser.add_argument("--weights_from", type=str | None, help="A finished run with the same training.")
        parser.add_class_arguments(_ConfiguredTracker, "ood")
        parser.add_class_arguments(ProbeSettings, "probe")
        parser.add_class_arguments(GuardSettings, "guard")
        parser.link_arguments("data.classes", "model.init_args.classes", apply_on="instantiate")

    @property
    def options(self) -> Any:
        return self.config[self.command]

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        if not isinstance(self.options.seed_everything, bool):
            with checking_settings():  # LightningCLI seeds next, and a seed out of range would end in a traceback.
                seed_everything(self.options.seed_everything, verbose=False)

    def choose_training(self) -> None:
        """Settle what the config leaves to the data. The run's config.yaml then records the choice."""
        built, seed = self.config_init[self.command], self.options.seed_everything
        if isinstance(model := self.model, Classifier) and (
            chosen := chosen_training(model, self.datamodule, built.guard, built.trainer)
        ):
            self.options.model.init_args.update(Namespace(**chosen))
            if not isinstance(seed, bool):
                seed_everything(seed, verbose=False)  # So that its config.yaml gives the same new weights.
            self.model = model.with_arguments(chosen)

    def check_data(self) -> None:
        if not self.options.get("data"):
            raise UserError("No data is named. Start from a benchmark's config, such as --config sst2.")

    def before_instantiate_classes(self) -> None:
        self.check_data()
        if backbone := self.options.model.get("init_args.backbone"):
            load_config(backbone)  # An unknown model should not have to wait for the data to download.


def add_run_options(parser: LightningArgumentParser) -> None:
    parser.add_argument("--run_dir", type=str | None, help="The run's folder.")
    about = "How often last.ckpt is written within an epoch."
    parser.add_argument("--checkpoint_minutes", type=float, default=CHECKPOINT_MINUTES, help=about)


def trainer_settings(settings: Any) -> dict[str, Any]:
    """Return a config's Trainer settings, with a number of devices and a progress bar that suits a log file."""
    given = settings.callbacks or []
    callbacks = list(given) if isinstance(given, list) else [given]
    if settings.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(TQDMProgressBar(refresh_rate=1 if sys.stdout.isatty() else 10))
    return {**settings, **device_settings(settings), "callbacks": callbacks}


def trains_on_pairs(args: list[str], configs: list[Path]) -> bool:
    """Return whether the last model named is one for sentence pairs, whose runs have other options."""
    models = [read_yaml(path).get("model") for path in configs if path.is_file()]
    named = [model.get("class_path") if isinstance(model, dict) else model for model in models]
    named += early_options(args).model
    name = str(next(filter(None, reversed(named)), ""))
    with suppress(ImportError, AttributeError, ValueError, TypeError):  # The parser will say what is wrong.
        return issubclass(getattr(modules, name, None) or resolve_name(name), PairModule)
    return False


_ABOUT = """\
Train, track OOD scores each epoch, evaluate the best checkpoint and write its guard. The common options:

  --config NAME|FILE        a benchmark's config, then any overlays; `lightning --help` lists the shipped ones
  --run_dir FOLDER          by default runs/<config>/seed-<N>
  --seed_everything 1
  --model.backbone NAME     a Hugging Face model or a folder; all model options: --model.help Classifier
  --model.lr 2e-5
  --data.caps.train 2000    keep a sample of a split; all data options: --data.help BenchmarkData
  --ood.detectors msp,gnome
  --ood.track_every_n_steps 50
  --probe.size 0            no probes
  --trainer.max_epochs 0    train nothing, and score only pre-trained features
  --trainer.devices 4       or auto for all; our default, null, is one, or one for each task of srun
  --trainer.logger false    no wandb
  --ckpt_path last          continue a stopped run

With --config custom, for your own data (all options: --data.help CustomData):

  --data.train FILE             with the columns `text` and `label`; or Rasa's data folder, or hf://datasets/NAME.
                                Repeat it for more files
  --data.text_column NAME       likewise --data.label_column, --data.group_column and --data.report_column
  --data.ood.NAME FILE          out-of-scope texts to measure detection on
  --data.out_of_scope_label L   rows with this label teach the guard what to reject
  --data.holdout_classes a,b    hide these classes from training, and measure detection on them
  --model.backbone accurate     or fast (the default), multilingual, or any Hugging Face encoder
  --model.freeze_encoder true   never fine-tune; false always does, and by default the data decides
  --guard.reject_style true     also reject a familiar request in an unfamiliar style
  --guard.exact true            hold rows out for calibration, for an exact guarantee
  --model.classifier NAME       guard a fine-tuned Hugging Face classifier as it is
  --guard.store_texts true      keep the training texts in the guard, to show the nearest ones

For sentence pairs, see `lightning paraphrase --help` and `lightning fit --config pairs-roberta --help`."""
_ABOUT_PAIRS = """\
Train one model of sentence pairs, and test it on each target. `lightning paraphrase fit` trains all of GAPX.

  --config pairs-NAME       positive, negative, distribution, roberta, bert, bart, bow or bilstm
  --config cpu              after it, for a reduced run
  --data.benchmark paws     or --data.train FILE, with the columns `text1`, `text2` and `label`
  --data.targets pit,mine=FILE
  --model.backbone NAME     all model options: --model.help Generator, PairClassifier, BagOfWords or BiLSTM"""


def resolve_configs(args: list[str], configs: list[Path]) -> tuple[list[str], str | None, bool]:
    """Return the arguments, the run's name, and whether it trains on sentence pairs."""
    pairs = trains_on_pairs(args, configs)
    return args, run_name(config_paths(args, PAIRS * pairs)), pairs


class FitCommand(Command):
    """Trains in a run directory, which gets the checkpoints, the logs and the results."""

    def __init__(self, args: list[str], name: str | None, pairs: bool) -> None:
        self.name = name
        with ExitStack() as self.resources:
            super().__init__("fit", args, _ABOUT_PAIRS if pairs else _ABOUT, pairs)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        self.choose_training()
        options, built, seed = self.options, self.config_init.fit, self.options.seed_everything
        shared: dict[str, Any] = {
            "module": self.model,
            "data": self.datamodule,
            "report": built.report,
            "name": self.name or self.datamodule.name,
            "seed": None if seed is False else seed,
            "checkpoint_minutes": options.checkpoint_minutes,
            "weights_source": Run(Path(source).expanduser()) if (source := options.get("weights_from")) else None,
            "resources": self.resources,
        }
        self.training: Training = (
            PairTraining(tracker=built.track, **shared)
            if self.pairs
            else OODTraining(tracker=built.ood, probe=built.probe, guard=built.guard, **shared)
        )
        return self.training.prepare(trainer_settings(built.trainer), options.run_dir, options.ckpt_path)

    def fit(self, **arguments: Any) -> None:
        config = self.options.clone()
        for key in {"run_dir", "ckpt_path", "weights_from"} & set(config.keys()):
            config[key] = None  # So that the saved config starts a new run, anywhere.
        self.training.start(self.command_parser.dump(config, skip_none=False))


_ABOUT_CHECKPOINT = """\
Print the classification metrics of a run's checkpoint: lightning {command} --run_dir RUN [--ckpt_path last]
The default is the best checkpoint. The run's config.yaml applies first, then any other options."""


class CheckpointCommand(Command):
    """Runs a command that reads a checkpoint, and leaves its run as it is."""

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        read_matching_checkpoint(self.model, Path(self.options.ckpt_path))
        if self.command == "predict":  # Standard output is for the rows.
            self.config_init.predict.trainer.enable_progress_bar = bool(self.options.output)
        settings = trainer_settings(self.config_init[self.command].trainer)
        settings["callbacks"] = [each for each in settings["callbacks"] if not isinstance(each, Checkpoint)]
        settings.update(logger=settings["logger"] or False, enable_checkpointing=False)
        return make_trainer(settings)


def run_on_checkpoint(
    command: str, args: list[str], kind: type[Command] = CheckpointCommand, about: str = _ABOUT_CHECKPOINT
) -> int:
    configs = config_paths(args)
    if not any(arg in ("-h", "--help") or ".help" in arg for arg in args):
        run, name = named_run(args, configs), early_options(args).ckpt_path or "best"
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
    kind(command, args, about.format(command=command), trains_on_pairs(args, configs))
    return 0


validate = partial(run_on_checkpoint, "validate")
test = partial(run_on_checkpoint, "test")
