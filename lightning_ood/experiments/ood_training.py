"""The `fit` of a classifier or a language model, with its detectors, probes and guard."""

from dataclasses import dataclass
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.utilities import rank_zero_info

from lightning_ood.callbacks import OODTracker
from lightning_ood.callbacks.probing import Prober, ProbeSettings
from lightning_ood.callbacks.results import OODResultsWriter, ResultsWriter
from lightning_ood.data.text import TextData
from lightning_ood.guard.plan import plan_guard
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.modules import Classifier
from lightning_ood.modules.base import TextModule
from lightning_ood.report.text import results_table
from lightning_ood.runs.directory import Run
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.training.forecast import cpu_rate, operations
from lightning_ood.training.run import Training


@dataclass(kw_only=True)
class OODTraining(Training):
    module: TextModule
    data: TextData
    tracker: OODTracker
    probe: ProbeSettings
    guard: GuardSettings

    def _plan(self, trains: bool) -> dict[str, Any]:
        self.module.align(self.data)
        self.detectors, self.plan = self.tracker.usable(self.module, self.data.corpus, trains), None
        if isinstance(self.module, Classifier) and self.guard.detector is not None:
            encoder, fine_tuned = self.module.network, self.module.has_own_encoder(trains)
            frozen = encoder.linear is not None
            self.plan = plan_guard(self.guard, self.data.corpus, encoder, fine_tuned, frozen, self.detectors)
        return {"ood": self.detectors}

    def _callbacks(self) -> tuple[list[Callback], ResultsWriter]:
        self.prober = Prober(self.probe, self.tracker.every_n_steps)
        writer = OODResultsWriter(self.run, self.detectors, self.plan, self.guard.alpha, self.report)
        return [self.tracker, self.prober], writer

    def _table(self, results: dict[str, Any]) -> str:
        return results_table(results)

    def _begin(self, earlier: Run | None) -> dict[str, Any]:
        self._forecast()
        recorded = earlier.read_recipe().get("probes") if earlier else None
        if earlier and earlier is self.weights_source:
            return {"probes": recorded}
        # A continued run keeps the source that it began with, whatever can be downloaded now.
        return {"probes": self.probes((recorded or {}).get("source"))}

    def probes(self, source: str | None = None) -> dict[str, Any] | None:
        """Choose the probes' sentences, fetching them if need be."""
        if self.trainer.max_epochs == 0 or "ft" not in self.module.source_names:
            return None
        return self.prober.prepare(self.data.corpus.train, self.module.network.max_length, source)

    def _forecast(self) -> None:
        if self.trainer.strategy.root_device.type != "cpu":
            return
        detector_set = DetectorSet(self.detectors | ({self.plan.detector: self.plan.spec} if self.plan else {}))
        work = operations(self.trainer, self.module, self.data, detector_set)
        if (hours := work / cpu_rate() / self.trainer.num_nodes / 3600) > 1.5:
            reduced = any("capped" in departure for departure in self.data.corpus.departures)
            remedy = "lower --data.caps" if reduced else "add the overlay `--config cpu` for a reduced run"
            rank_zero_info(f"On this CPU the run will take hours (roughly {hours:.0f}). Use a GPU, or {remedy}.")
