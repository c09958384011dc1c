"""The `fit` of one model of sentence pairs."""

import logging
from dataclasses import dataclass
from typing import Any

from pytorch_lightning import Callback

from lightning_ood.callbacks import TransferTracker
from lightning_ood.callbacks.finishing import Finisher
from lightning_ood.callbacks.pair_results import PairResultsWriter
from lightning_ood.data import PairData
from lightning_ood.experiments.training import Training
from lightning_ood.modules.pairs import PairModule
from lightning_ood.report.record import Record
from lightning_ood.report.transfer import transfer_text
from lightning_ood.runs.directory import Run

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class PairTraining(Training):
    module: PairModule
    data: PairData
    tracker: TransferTracker

    def _plan(self, trains: bool) -> dict[str, Any]:
        self.data.corpus  # noqa: B018 (Faulty data is refused before a folder is made.)
        return {}

    def _callbacks(self) -> tuple[list[Callback], Finisher]:
        return [self.tracker], PairResultsWriter(self.run, self.report)

    def _table(self, results: dict[str, Any]) -> str:
        return transfer_text([Record(self.run, results)])

    def _begin(self, earlier: Run | None) -> dict[str, Any]:
        pairs = self.data.corpus.train.of_class(self.module.label).pairs
        if cut := sum(self.module.network.truncated(pairs)):
            log.warning("%d of %d training pairs are cut. Raise max_length to read them whole.", cut, len(pairs))
        return {"truncated": {"train": cut}}
