"""The LightningCLI of `fit`: it gives the Trainer a run directory, with its checkpoints and loggers."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer

from lightning_ood.cli.configs import PAIRS, run_name, with_config_paths
from lightning_ood.cli.lightning import Command, trainer_settings, trains_on_pairs
from lightning_ood.experiments.ood_training import OODTraining
from lightning_ood.paraphrase.training import PairTraining
from lightning_ood.runs.directory import Run
from lightning_ood.training.run import Training

_ABOUT = """\
Train, track OOD scores each epoch, evaluate the best checkpoint and write its guard. The common options:

  --config NAME|FILE        a benchmark's config, then any overlays; `lightning --help` lists the shipped ones
  --run_dir FOLDER          by default runs/<config>/seed-<N>
  --seed_everything 1
  --model.backbone NAME     a Hugging Face encoder or a folder; all model options: --model.help Classifier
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

  --data.train FILE             with the columns `text` and `label`; or a Hugging Face data set
  --data.text_column NAME       likewise --data.label_column, --data.group_column and --data.report_column
  --data.ood.NAME FILE          out-of-scope texts to measure detection on
  --data.holdout_classes a,b    hide these classes from training, and measure detection on them
  --model.freeze_encoder true   train a head only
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


def for_its_task(args: list[str], configs: list[Path]) -> tuple[list[str], str | None, bool]:
    """The arguments with the configs' paths, the run's name, and whether it is on sentence pairs."""
    pairs = trains_on_pairs(args, configs)
    args, configs = with_config_paths(args, PAIRS * pairs)
    return args, run_name(configs), pairs


class FitCommand(Command):
    def __init__(self, args: list[str], name: str | None, pairs: bool) -> None:
        self.name = name
        with ExitStack() as self.resources:
            super().__init__("fit", args, _ABOUT_PAIRS if pairs else _ABOUT, pairs)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options, made, seed = self.options, self.config_init.fit, self.options.seed_everything
        shared: dict[str, Any] = {
            "module": self.model,
            "data": self.datamodule,
            "report": made.report,
            "name": self.name or self.datamodule.name,
            "seed": None if seed is False else seed,
            "checkpoint_minutes": options.checkpoint_minutes,
            "weights_source": Run(Path(source).expanduser()) if (source := options.get("weights_from")) else None,
            "resources": self.resources,
        }
        self.training: Training = (
            PairTraining(tracker=made.track, **shared)
            if self.pairs
            else OODTraining(tracker=made.ood, probe=made.probe, guard=made.guard, **shared)
        )
        return self.training.prepare(trainer_settings(made.trainer), options.run_dir, options.ckpt_path)

    def fit(self, **arguments: Any) -> None:
        config = self.options.clone()
        for key in {"run_dir", "ckpt_path", "weights_from"} & set(config.keys()):
            config[key] = None  # So that the saved config starts a new run, anywhere.
        self.training.start(self._parser("fit").dump(config, skip_none=False))
