"""The LightningCLI of `fit`: it gives the Trainer a run directory, with its checkpoints and loggers."""

from contextlib import ExitStack
from typing import Any

from pytorch_lightning import Trainer

from lightning_ood.cli.lightning import Command
from lightning_ood.experiments.training import Training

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
  --trainer.logger false    no wandb
  --ckpt_path last          continue a stopped run

With --config custom, for your own data (all options: --data.help CustomData):

  --data.train FILE             with the columns `text` and `label`; or a Hugging Face data set
  --data.text_column NAME       likewise --data.label_column, --data.group_column and --data.report_column
  --data.ood.NAME FILE          out-of-scope texts to measure detection on
  --data.holdout_classes a,b    hide these classes from training, and measure detection on them
  --model.freeze_encoder true   train a head only
  --model.classifier NAME       guard a fine-tuned Hugging Face classifier as it is
  --guard.store_texts true      keep the training texts in the guard, to show the nearest ones"""


class FitCommand(Command):
    def __init__(self, args: list[str], name: str | None) -> None:
        self.name = name
        with ExitStack() as self.resources:
            super().__init__("fit", args, _ABOUT)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options, seed = self.options, self.options.seed_everything
        self.training = Training(
            self.model,
            self.datamodule,
            self.config_init.fit.ood,
            self.config_init.fit.probe,
            self.config_init.fit.guard,
            self.config_init.fit.report,
            name=self.name or self.datamodule.benchmark.name,
            seed=None if seed is False else seed,
            resources=self.resources,
        )
        return self.training.prepare(self.trainer_settings(), options.run_dir, options.ckpt_path)

    def fit(self, **arguments: Any) -> None:
        config = self.options.clone()
        config.run_dir = config.ckpt_path = None  # So that the saved config starts a new run, anywhere.
        self.training.start(self._parser("fit").dump(config, skip_none=False))
