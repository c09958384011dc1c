"""The `fit` of a classifier or a language model, with its detectors, probes and guard."""

from dataclasses import dataclass
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.utilities import rank_zero_info

from lightning_ood.callbacks import OODTracker
from lightning_ood.callbacks.finishing import Finisher
from lightning_ood.callbacks.forecast import cpu_rate, operations
from lightning_ood.callbacks.probing import Prober, ProbeSettings
from lightning_ood.callbacks.results import ResultsWriter
from lightning_ood.data import BenchmarkData
from lightning_ood.experiments.guarding import plan_for
from lightning_ood.experiments.training import Training
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.modules import Classifier
from lightning_ood.modules.base import TextModule
from lightning_ood.report.table import results_table
from lightning_ood.runs.directory import Run
from lightning_ood.scoring.panel import Panel
from lightning_ood.scoring.specs import Spec, as_begun


@dataclass(kw_only=True)
class OODTraining(Training):
    module: TextModule
    data: BenchmarkData
    tracker: OODTracker
    probe: ProbeSettings
    guard: GuardSettings

    def _plan(self, trains: bool) -> dict[str, Any]:
        self.module.align(self.data)
        return self._use(self.tracker.usable(self.module, self.data.corpus, trains), trains)

    def _take_up(self, stored: dict[str, Any], trains: bool) -> dict[str, Any]:
        if (begun := as_begun(self.detectors, stored.get("ood", {}))) == self.detectors:
            return self._parts
        self.tracker.specs = begun
        return self._use(begun, trains)

    def _use(self, detectors: dict[str, Spec], trains: bool) -> dict[str, Any]:
        self.detectors, self.plan = detectors, None
        if isinstance(self.module, Classifier) and self.guard.detector is not None:
            self.plan = plan_for(self.module, self.data, self.guard, trains, self.detectors)
        return {"ood": self.detectors}

    def _callbacks(self) -> tuple[list[Callback], Finisher]:
        self.prober = Prober(self.probe, self.tracker.every_n_steps)
        return [self.tracker, self.prober], ResultsWriter(self.run, self.detectors, self.plan, self.report)

    def _table(self, results: dict[str, Any]) -> str:
        return results_table(results)

    def _begin(self, earlier: Run | None) -> dict[str, Any]:
        self._forecast()
        recorded = earlier.read_recipe().get("probes") if earlier else None
        if earlier and earlier is self.twin:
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
        panel = Panel(self.detectors | (self.plan.specs if self.plan else {}))
        work = operations(self.trainer, self.module, self.data, panel)
        if (hours := work / cpu_rate() / self.trainer.num_nodes / 3600) > 1.5:
            reduced = any("capped" in departure for departure in self.data.corpus.departures)
            remedy = "lower --data.caps" if reduced else "add the overlay `--config cpu` for a reduced run"
            rank_zero_info(f"On this CPU the run will take hours (roughly {hours:.0f}). Use a GPU, or {remedy}.")
