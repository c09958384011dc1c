"""Scores a trained model of sentence pairs, and writes its run's results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import Logger

from lightning_ood.callbacks.results import ResultsWriter
from lightning_ood.corpus.pairs import PairCorpus
from lightning_ood.corpus.splits import Pairs
from lightning_ood.data.pairs import PairData
from lightning_ood.encoders.pairs import PairModel
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.loggers.wandb_media import upload
from lightning_ood.modules.base import placement_of
from lightning_ood.modules.pairs import PairModule
from lightning_ood.paraphrase.report import report_on, transfer_text
from lightning_ood.report.page import ReportSettings, write_own_report
from lightning_ood.report.record import FinishedRun
from lightning_ood.runs.directory import Run, split_digest
from lightning_ood.scoring.evaluation import log_keys


def score_pairs(name: str, split: Pairs, models: Mapping[str, PairModel], placement: Placement) -> dict[str, Any]:
    """Return a split as a table, with a column of each model's values. They are computed in float32."""
    pairs, exact = split.pairs, replace(placement, precision="float32")
    columns: dict[str, Any] = {"text1": split.texts, "text2": split.seconds, "label": split.labels}
    columns["truncated"] = np.any([model.truncated(pairs) for model in models.values()], axis=0)
    for role, model in models.items():
        columns[role] = model.values(pairs, exact, f"Scoring {name} ({role})").double().numpy()
        if not np.isfinite(columns[role]).all():
            raise UserError(f"The {role} model gives NaN on {name}, so its training has diverged. Give a lower `lr`.")
    return columns


def metrics_of(module: PairModule, columns: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    return {module.variant: module.summarise(torch.tensor(columns[module.variant]), torch.tensor(columns["label"]))}


def corpus_results(corpus: PairCorpus) -> dict[str, Any]:
    """Return the entries of `results.json` that describe the data, which every run on pairs has."""
    return {
        "sizes": {name: len(split) for name, split in corpus.splits.items()},
        "data": {name: split_digest(split) for name, split in corpus.splits.items()},
        "ood": {},
    }


def finish_run(
    run: Run, results: dict[str, Any], loggers: Sequence[Logger], step: int, settings: ReportSettings
) -> None:
    """Log the results, write them with the report, and print them."""
    for logger in loggers:
        logger.log_metrics({"epoch": results["epoch"], **log_keys("transfer", results["transfer"])}, step=step)
        logger.save()
    page = write_own_report(run, results, report_on) if settings.enabled else None
    run.write_results(results)
    see = f"\nThe report, with pictures: {run.report}" if page else ""
    print(f"\n{transfer_text([FinishedRun(run, results)])}\nWritten to {run.path}{see}", flush=True)
    upload(loggers, page, {}, settings.upload_texts)


class PairResultsWriter(ResultsWriter):
    def finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, data = cast(PairModule, pl_module), cast(PairData, trainer.datamodule)  # type: ignore[attr-defined]
        corpus, models = data.corpus, {module.variant: module.network}
        epoch = self.restore_best(trainer, module)
        tables = {
            name: score_pairs(name, split, models, placement_of(trainer)) for name, split in corpus.held_out.items()
        }
        if not trainer.is_global_zero:
            return
        for name, columns in tables.items():
            self.run.write_scores(name, columns)
        self.run.write_split("train", corpus.train)
        transfer = {name: metrics_of(module, tables[name]) for name in corpus.targets}
        results = self.header | corpus_results(corpus)
        results |= {
            "departures": self.header["departures"] + self.shortfalls(trainer, module),
            "test": {"accuracy": None, "macro_f1": None} | next(iter(transfer.values()))[module.variant],
            "transfer": transfer,
            "truncated": results["truncated"] | {name: int(table["truncated"].sum()) for name, table in tables.items()},
            "epoch": epoch,
            "steps": self.steps,
        }
        finish_run(self.run, results, trainer.loggers, max(trainer.global_step - 1, 0), self.reporting)
