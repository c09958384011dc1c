"""The end of `fit`: evaluate the best checkpoint on whole splits and write the run directory."""

from typing import Any, cast

import torch
from pytorch_lightning import LightningModule, Trainer

from lightning_ood.callbacks.finishing import Finisher
from lightning_ood.callbacks.media import upload
from lightning_ood.callbacks.rounds import corpus_of, log_everywhere
from lightning_ood.guard.audit import audit
from lightning_ood.guard.plan import Plan
from lightning_ood.modules import Classifier
from lightning_ood.modules.base import TextModule, placement_of
from lightning_ood.report.settings import ReportSettings
from lightning_ood.report.table import results_table
from lightning_ood.report.writing import write_own_report
from lightning_ood.runs.directory import Run, split_digest
from lightning_ood.scoring.evaluation import (
    log_keys,
    measure,
    needs_predictions,
    probabilities_of,
    score_splits,
    score_table,
    store_features,
)
from lightning_ood.scoring.panel import Panel
from lightning_ood.scoring.specs import Spec, on_pretrained_views
from lightning_ood.scoring.views import LOGITS, Features, encode


class ResultsWriter(Finisher):
    def __init__(self, run: Run, detectors: dict[str, Spec], plan: Plan | None, reporting: ReportSettings) -> None:
        super().__init__(run, reporting)
        self.detectors = detectors
        self.plan = plan

    def finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, corpus, placement = cast(TextModule, pl_module), corpus_of(trainer), placement_of(trainer)
        trained = self.steps["done"] > 0
        predicts = trained or module.ready
        epoch = self.restore_best(trainer, module) if predicts else 0
        if trained:
            module.float()  # As `evaluate` and the guard will run it, whatever `bf16-true` made of it.
        panel = Panel(self.detectors if predicts else on_pretrained_views(self.detectors))
        plan = self.plan if self.plan and self.plan.classifies == predicts else None  # Not if stopped before a step.
        features: dict[str, Features] = {}
        for name, split in corpus.splits.items():
            views = panel.views(name) | (plan.views(name) if plan else set())
            views |= {module.main_view} if predicts and needs_predictions(name, split) else set()
            features[name] = encode(split.texts, views, module.sources(), placement, f"Encoding {name}")
        if not trainer.is_global_zero:
            return

        test: dict[str, float | None] = {"accuracy": None, "macro_f1": None}
        if predicts and (corpus.test.labels or module.main_view != LOGITS):
            test |= module.summarise(features["test"][module.main_view], torch.tensor(corpus.test.labels or []))
        scores = score_splits(panel, corpus.splits, features, placement.device)
        report = None
        verdicts: dict[str, dict[str, Any]] = {}
        if plan and isinstance(module, Classifier):
            guard = plan.build(module.encoders(trained), features, placement)
            guard.save(self.run.guard)
            report, verdicts = audit(guard, corpus, {name: features[name] for name in scores}, plan.settings.alpha)
        for name, split in corpus.splits.items():
            self.run.write_split(name, split)
            if name in scores:
                columns = score_table(split, corpus.classes, probabilities_of(features[name]), scores[name])
                self.run.write_scores(name, columns | verdicts.get(name, {}))
        sizes = {"train": 0, "validation": 0, "calibration": 0} | {
            name: len(split) for name, split in corpus.splits.items()
        }
        results: dict[str, Any] = self.header | {
            "departures": self.header["departures"] + self.shortfalls(trainer, module),
            "sizes": sizes,
            "test": test,
            "ood": measure(scores),
            "guard": report,
            "epoch": epoch,
            "steps": self.steps,
            "precision": placement.precision,
            "classes": corpus.classes,
            "detectors": panel.specs,
            "data": {name: split_digest(split) for name, split in corpus.splits.items()},
            "features": {name: store_features(self.run, name, found) for name, found in features.items()},
        }
        log_everywhere(trainer, log_keys("test", test) | log_keys("ood", results["ood"]), epoch, self.steps["done"])
        page = write_own_report(self.run, results) if self.reporting.enabled else None
        self.run.write_results(results)
        use = f"\nScore a file with its guard: {self.run.scoring(report['alpha'])}" if report else ""
        see = f"\nThe report, with pictures: {self.run.report}" if page else ""
        print(f"\n{results_table(results)}\nWritten to {self.run.path}{see}{use}", flush=True)
        upload(trainer.loggers, page, scores, self.reporting.upload_texts)
