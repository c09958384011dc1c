"""Training one model of sentence pairs, and the settings of a command that trains several."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml
from pytorch_lightning import Callback, seed_everything

from lightning_ood.callbacks.results import ResultsWriter
from lightning_ood.paraphrase.callbacks import PairResultsWriter, TransferTracker
from lightning_ood.paraphrase.data import PairData
from lightning_ood.paraphrase.modules import Generator, PairClassifier, PairModule
from lightning_ood.paraphrase.transfer import transfer_text
from lightning_ood.report.record import FinishedRun
from lightning_ood.report.settings import ReportSettings
from lightning_ood.runs.claims import default_path
from lightning_ood.runs.directory import Run
from lightning_ood.training.run import Training

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class PairTraining(Training):
    module: PairModule
    data: PairData
    tracker: TransferTracker

    def _plan(self, trains: bool) -> dict[str, Any]:
        self.data.corpus  # noqa: B018 (Faulty data is refused before a folder is made.)
        return {}

    def _callbacks(self) -> tuple[list[Callback], ResultsWriter]:
        return [self.tracker], PairResultsWriter(self.run, self.report)

    def _table(self, results: dict[str, Any]) -> str:
        return transfer_text([FinishedRun(self.run, results)])

    def _begin(self, earlier: Run | None) -> dict[str, Any]:
        pairs = self.data.corpus.train.of_class(self.module.label).pairs
        if cut := sum(self.module.network.truncated(pairs)):
            log.warning("%d of %d training pairs are cut. Raise max_length to read them whole.", cut, len(pairs))
        return {"truncated": {"train": cut}}


@dataclass(kw_only=True)
class PairJob:
    """Makes what each model needs anew, since loggers and callbacks serve one Trainer only.

    Attributes:
        config: All settings, in plain values.
        trainer: Returns a Trainer's arguments.
    """

    config: dict[str, Any]
    data: PairData
    trainer: Callable[[], dict[str, Any]]
    name: str
    run_dir: str | None

    @property
    def seed(self) -> int:
        return int(self.config["seed_everything"])

    @property
    def title(self) -> str:
        return f"{self.name}/{default_path(self.name, self.seed).name}"

    @property
    def report(self) -> ReportSettings:
        return ReportSettings(**self.config["report"])

    def tracker(self) -> TransferTracker:
        return TransferTracker(**self.config["track"])

    def module(self, role: str, seed: int | None = None) -> PairModule:
        """Seeded as plain `fit` would seed it."""
        seed_everything(self.seed if seed is None else seed, workers=True, verbose=False)
        kind, arguments = self._model(role)
        return kind(**arguments)

    def config_text(self, role: str | None = None) -> str:
        """The `config.yaml` of the whole, or of the plain `fit` of one model."""
        config = self.config
        if role:
            kind, arguments = self._model(role)
            config = {key: config[key] for key in ("seed_everything", "checkpoint_minutes", "data", "trainer", "track")}
            config["model"] = {"class_path": f"lightning_ood.modules.{kind.__name__}", "init_args": arguments}
        return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)

    def _model(self, role: str) -> tuple[type[PairModule], dict[str, Any]]:
        if role == "classifier":
            return PairClassifier, self.config["classifier"]
        return Generator, {"role": role, **self.config["generator"]}
