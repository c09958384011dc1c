"""The end of `fit`: evaluate the best checkpoint on whole splits, and write the run directory."""

import math
from abc import ABC, abstractmethod
from typing import Any, cast

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_ood.callbacks.periodic import corpus_of, monitors
from lightning_ood.catalogue.open_intent import OPEN_INTENT
from lightning_ood.corpus.splits import ID_SPLITS, Corpus
from lightning_ood.encoders.placement import Placement
from lightning_ood.guard import storage
from lightning_ood.guard.audit import GuardColumns, audit
from lightning_ood.guard.building import GuardState, build_guard
from lightning_ood.guard.checks import warn_of_findings
from lightning_ood.guard.data import guard_data
from lightning_ood.guard.of_run import DefaultGuard, all_rows
from lightning_ood.guard.plan import Plan
from lightning_ood.loggers.wandb_media import upload
from lightning_ood.loggers.wandb_runs import log_to_all_loggers
from lightning_ood.metrics.functional import classification_metrics
from lightning_ood.modules import Classifier
from lightning_ood.modules.base import BaseModule, TextModule, placement_of, read_checkpoint
from lightning_ood.report import single
from lightning_ood.report.page import ReportSettings, write_own_report
from lightning_ood.report.text import accuracy_with_ood, results_table
from lightning_ood.runs.directory import Run, split_digest
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.evaluation import (
    Scores,
    is_scored,
    log_keys,
    measure,
    needs_predictions,
    probabilities_of,
    score_splits,
    score_table,
    store_features,
)
from lightning_ood.scoring.open_intent import open_intent_figures
from lightning_ood.scoring.specs import Spec, on_pretrained_views
from lightning_ood.scoring.supplies import ModelSupplies
from lightning_ood.scoring.views import LOGITS, Features, encode


class ResultsWriter(Callback, ABC):
    """Writes a run's results when `fit` ends.

    Attributes:
        header: What `results.json` says about the run beside what is measured here.
        steps: The optimiser steps that were `planned`, that were `done`, and that were `validated`.
    """

    def __init__(self, run: Run, reporting: ReportSettings) -> None:
        self.run = run
        self.reporting = reporting
        self.header: dict[str, Any] = {}
        self.steps = {"planned": 0, "done": 0, "validated": 0}

    @abstractmethod
    def finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Evaluate and write. All ranks share the encoding, and rank 0 alone scores, writes and prints."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.steps["done"] = self.steps["done"] or trainer.global_step
        self.finish(trainer, pl_module)
        placement_of(trainer).wait()

    def state_dict(self) -> dict[str, Any]:
        return self.steps

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.steps = state_dict

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        planned = trainer.estimated_stepping_batches
        self.steps["planned"] = int(planned) if math.isfinite(planned) else 0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.steps["validated"] = trainer.global_step

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.run = placement_of(trainer).gather(self.run)[0]  # Only rank 0 knows which folder it found free.

    def shortfalls(self, trainer: Trainer, module: BaseModule) -> list[str]:
        """Return a note on each way in which the model was trained less than its settings suggest."""
        steps, planned, validated = (self.steps[key] for key in ("done", "planned", "validated"))
        if not steps:
            return [] if trainer.max_epochs == 0 else ["training stopped before its first step"]
        notes = [f"training stopped after {steps} of {planned} steps"] if steps < planned else []
        notes += [f"{kind} used test and OOD texts, through {key}" for kind, key in monitors(trainer, "track/")]
        if not module.monitor:
            return notes
        if not validated:
            notes.append("no validation chose the final weights")
        elif validated < steps:
            notes.append(
                f"the last {steps - validated} of {steps} steps came after the last validation, and are not used"
            )
        return notes

    def restore_best(self, trainer: Trainer, module: BaseModule) -> float:
        """Load the selected weights, and return the epoch that they are from."""
        best = self.run.checkpoint("best")
        trainer.strategy.barrier()
        if not trainer.strategy.broadcast(best.is_file()):
            trainer.save_checkpoint(best, weights_only=True)
            return module.epochs_done
        checkpoint = read_checkpoint(best)
        module.load_state_dict(checkpoint["state_dict"])
        return cast(float, checkpoint["lightning_ood"]["epochs"])


class OODResultsWriter(ResultsWriter):
    state_key = "ResultsWriter"  # Stored checkpoints keep the step counts under this name.

    def __init__(
        self,
        run: Run,
        detectors: dict[str, Spec],
        guard: Plan | DefaultGuard | None,
        alpha: float,
        reporting: ReportSettings,
    ) -> None:
        super().__init__(run, reporting)
        self.detectors = detectors
        self.guard = guard
        self.alpha = alpha

    def finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, corpus, placement = cast(TextModule, pl_module), corpus_of(trainer), placement_of(trainer)
        trained = self.steps["done"] > 0
        predicts = trained or module.ready
        epoch = self.restore_best(trainer, module) if predicts else 0
        if trained and not module.hparams.get("dtype"):
            module.float()  # As `evaluate` and the guard will run it, whatever `bf16-true` made of it.
        splits = {name: split for name, split in corpus.splits.items() if not corpus.origin.stands_in(name)}
        detector_set = DetectorSet(self.detectors if predicts else on_pretrained_views(self.detectors))
        if corpus.origin.too_few:  # Without held-out rows, a fusion could not learn the scales of its parts.
            detector_set = DetectorSet({})
        # A run that stopped before its first step cannot have the guard that was planned.
        plan = self.guard if isinstance(self.guard, Plan) and bool(self.guard.classes) == predicts else None
        has_open_class = self.header["benchmark"] in OPEN_INTENT and predicts and module.main_view == LOGITS
        features: dict[str, Features] = {}
        for name, split in splits.items():
            views = detector_set.views(name) | (plan.views() if plan else set())
            views |= {module.main_view} if predicts and needs_predictions(name, split) else set()
            views |= detector_set.views("test") if has_open_class and name == "validation" else set()
            features[name] = encode(split.texts, views, module.sources(), placement, f"Encoding {name}")
        if not trainer.is_global_zero:
            return

        test: dict[str, float | None] = {"accuracy": None, "macro_f1": None}
        if predicts and "test" in splits and (corpus.test.labels or module.main_view != LOGITS):
            test |= module.summarise(features["test"][module.main_view], torch.tensor(corpus.test.labels or []))
        scores: Scores = {name: {} for name in splits if is_scored(name)}
        if detector_set.specs:
            scores = score_splits(
                detector_set, splits, features, placement.device, ModelSupplies(module.sources(), placement)
            )
        tables = {
            name: score_table(corpus.splits[name], corpus.classes, probabilities_of(features[name]), columns)
            for name, columns in scores.items()
        }
        report = None
        if isinstance(module, Classifier) and (guards := self._guards(module, corpus, plan, features, placement)):
            tested, final = guards
            storage.save(final, self.run.guard)
            if given := corpus.origin.given_rows:
                warn_of_findings(all_rows(corpus) if isinstance(self.guard, DefaultGuard) else given["train"], final)
            for name, table in tables.items():
                table |= GuardColumns.of(tested).columns(corpus.splits[name].texts, features[name])
            report = audit(tested, corpus, tables, self.alpha)
            if isinstance(self.guard, DefaultGuard):
                report["fine_tuned"] = final.scorer.encoders["pre"] is not self.guard.encoder
                rows = all_rows(corpus)
                report["copies"] = len(rows) - len({(row.key, row.class_name) for row in rows})
                if final is not tested:
                    report["refitted_on"] = len(rows)
            if tested.scorer.plan.kernel_views and "test" in tables:  # Its labels are the ones that the user acts on.
                positions = {name: position for position, name in enumerate(corpus.classes)}
                predictions = torch.tensor([positions.get(name, 0) for name in tables["test"]["prediction"]])
                test |= classification_metrics(predictions, torch.tensor(corpus.test.labels))
        for name, split in splits.items():
            self.run.write_split(name, split)
            if name in tables:
                self.run.write_scores(name, tables[name])
        sizes = dict.fromkeys(ID_SPLITS, 0) | {name: len(split) for name, split in splits.items()}
        results: dict[str, Any] = self.header | {
            "departures": self.header["departures"] + self.shortfalls(trainer, module),
            "sizes": sizes,
            "test": test,
            "copies": dict(corpus.origin.copies),
            "ood": measure(scores) if "test" in scores else {},
            "guard": report,
            "epoch": epoch,
            "steps": self.steps,
            "precision": placement.precision,
            "classes": corpus.classes,
            "detectors": detector_set.specs,
            "data": {name: split_digest(split) for name, split in splits.items()},
            "features": {name: store_features(self.run, name, found) for name, found in features.items()},
        }
        if has_open_class:
            results["open_intent"] = open_intent_figures(detector_set, corpus.test, features, scores)
        if report:
            report["accepted_accuracy_with_ood"] = accuracy_with_ood(results)
        log_to_all_loggers(trainer, log_keys("test", test) | log_keys("ood", results["ood"]), epoch, self.steps["done"])
        page = write_own_report(self.run, results, single.report_on) if self.reporting.enabled else None
        self.run.write_results(results)
        use = f"\nScore a file with its guard: {self.run.scoring(report['alpha'])}" if report else ""
        see = f"\nThe report, with pictures: {self.run.report}" if page else ""
        print(f"\n{results_table(results)}\nWritten to {self.run.path}{see}{use}", flush=True)
        upload(trainer.loggers, page, scores, self.reporting.upload_texts)

    def _guards(
        self, module: Classifier, corpus: Corpus, plan: Plan | None, features: dict[str, Features], placement: Placement
    ) -> tuple[GuardState, GuardState] | None:
        """Return the guard to report on and the guard to save, which differ if the test rows can still join."""
        trained = self.steps["done"] > 0
        if isinstance(self.guard, DefaultGuard):
            return self.guard.build(corpus, module.network if trained else None, placement)
        if not plan:
            return None
        encoders, views = module.encoders(trained), plan.views()
        kept = {name: {view: found[view] for view in views} for name, found in features.items()}
        data = guard_data(corpus, kept, encoders["pre"], keep_texts=plan.neighbour_view is not None)
        guard = build_guard(plan, encoders, data, placement, module.network.linear if plan.head_view else None)
        return guard, guard
