"""The `fit` of a classifier or a language model, with its detectors, probes and guard."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.utilities import rank_zero_info

from lightning_ood.callbacks import OODTracker
from lightning_ood.callbacks.probing import Prober, ProbeSettings
from lightning_ood.callbacks.results import OODResultsWriter, ResultsWriter
from lightning_ood.corpus.out_of_scope import warn_of_ambiguous
from lightning_ood.corpus.own import describe_splits
from lightning_ood.data.text import TextData
from lightning_ood.errors import UserError
from lightning_ood.guard.calibration import check_share
from lightning_ood.guard.choosing import fine_tuning_may_pay, readable_encoder
from lightning_ood.guard.of_run import DefaultGuard, describe_rows, rows_of
from lightning_ood.guard.plan import Plan, plan_guard
from lightning_ood.guard.settings import GuardSettings
from lightning_ood.modules import Classifier
from lightning_ood.modules.base import TextModule
from lightning_ood.report.text import results_table
from lightning_ood.runs.directory import Run
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.training.forecast import cpu_rate, operations
from lightning_ood.training.run import Training


def has_default_guard(module: Classifier, data: TextData, guard: GuardSettings) -> bool:
    origin = data.corpus.origin
    outside = origin.out_of_scope_labels
    return bool(origin.given_rows) and guard.uses_kernel(len(data.classes), bool(module.classifier), outside)


def chosen_training(
    module: Classifier, data: TextData, guard: GuardSettings, trainer: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of `Classifier` that the default guard chooses, where the config leaves them open."""
    given, chosen = module.hparams, dict[str, Any]()
    if not has_default_guard(module, data, guard) or len(data.classes) == 1:  # One class is never fine-tuned.
        return chosen
    length_given = trainer["max_epochs"] is not None or trainer["max_steps"] != -1
    if given["freeze_encoder"] is None:
        if trainer["max_epochs"] == 0 and module.variant == "ce":
            return {"freeze_encoder": True}
        if (
            length_given
            or given["lr"] is not None
            or given.get("loss", "ce") not in (None, "prototype")
            or module.variant not in ("ce", "prototype")
        ):
            chosen["freeze_encoder"] = False
        elif not fine_tuning_may_pay(rows_of(data.corpus, with_test=True)):
            return {"freeze_encoder": True, "loss": None}
    if module.fine_tunes and module.variant == "ce" and given.get("loss", "ce") is None:
        chosen["loss"] = "prototype"
    return chosen


@dataclass(kw_only=True)
class OODTraining(Training):
    module: TextModule
    data: TextData
    tracker: OODTracker
    probe: ProbeSettings
    guard: GuardSettings

    def _plan(self, trains: bool) -> dict[str, Any]:
        self.module.align(self.data)
        self._check_own_data(trains)
        self.detectors = self.tracker.usable(self.module, self.data.corpus, trains)
        self.plan: Plan | DefaultGuard | None = None
        if not isinstance(module := self.module, Classifier) or self.guard.detector is None:
            return {"ood": self.detectors}
        if has_default_guard(module, self.data, self.guard):
            check_share("guard.alpha", self.guard.alpha)
            rows = rows_of(self.data.corpus, with_test=True)
            encoder = readable_encoder(module.backbone, module.network.max_length, rows, may_switch=False)
            undecided = module.hparams["freeze_encoder"] is None
            self.plan = DefaultGuard(self.guard, encoder, self.data.sample_seed, may_undo_tuning=undecided)
        else:
            fine_tuned, frozen = module.has_own_encoder(trains), module.variant == "frozen"
            self.plan = plan_guard(self.guard, self.data.corpus, module.network, fine_tuned, frozen, self.detectors)
        return {"ood": self.detectors}

    def _check_own_data(self, trains: bool) -> None:
        """Refuse a user's data if it does not suit the guard, and otherwise say what becomes of its rows."""
        corpus, module = self.data.corpus, self.module
        is_default = isinstance(module, Classifier) and has_default_guard(module, self.data, self.guard)
        if (outside := corpus.origin.out_of_scope_labels) and not is_default:
            raise UserError(
                f"Only a classifier's default guard learns from out-of-scope rows, such as those labelled "
                f"{outside[0]!r}. Leave them out, with data.out_of_scope_label, or set that to [] to keep them."
            )
        if (too_few := corpus.origin.too_few) and (trains or not is_default):
            hint = " The default guard needs no splits, if it is not fine-tuned." if len(corpus.classes) > 1 else ""
            raise UserError(too_few + hint)
        warn_of_ambiguous(corpus.classes if corpus.origin.given_rows else ())
        if is_default:
            describe_rows(corpus, trains)
        elif corpus.origin.given_rows:
            describe_splits(corpus)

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
        detector_set = DetectorSet(
            self.detectors | ({self.plan.detector: self.plan.spec} if isinstance(self.plan, Plan) else {})
        )
        work = operations(self.trainer, self.module, self.data, detector_set)
        if (hours := work / cpu_rate() / self.trainer.num_nodes / 3600) > 1.5:
            reduced = any("capped" in departure for departure in self.data.corpus.departures)
            remedy = "lower --data.caps" if reduced else "add the overlay `--config cpu` for a reduced run"
            rank_zero_info(f"On this CPU the run will take hours (roughly {hours:.0f}). Use a GPU, or {remedy}.")
