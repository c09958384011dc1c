"""The end of the `fit` of one model of sentence pairs: score all held-out pairs and write the run directory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import Logger

from lightning_ood.callbacks.finishing import Finisher
from lightning_ood.callbacks.media import upload
from lightning_ood.catalogue.pairs import PairCorpus, Pairs
from lightning_ood.data import PairData
from lightning_ood.encoding.pair_models import PairModel
from lightning_ood.encoding.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.modules.base import placement_of
from lightning_ood.modules.pairs import PairModule
from lightning_ood.report.record import Record
from lightning_ood.report.settings import ReportSettings
from lightning_ood.report.transfer import transfer_text
from lightning_ood.report.writing import write_own_report
from lightning_ood.runs.directory import Run, split_digest
from lightning_ood.scoring.evaluation import log_keys


def scored(name: str, split: Pairs, models: Mapping[str, PairModel], placement: Placement) -> dict[str, Any]:
    """The table of a split, with a column of values for each model. They are in float32, as a predictor's are."""
    pairs, exact = split.pairs, replace(placement, precision="float32")
    columns: dict[str, Any] = {"text1": split.texts, "text2": split.seconds, "label": split.labels}
    columns["truncated"] = np.any([model.truncated(pairs) for model in models.values()], axis=0)
    for role, model in models.items():
        columns[role] = model.values(pairs, exact, f"Scoring {name} ({role})").double().numpy()
        if not np.isfinite(columns[role]).all():
            raise UserError(f"The {role} model gives NaN on {name}, so its training has diverged. Give a lower `lr`.")
    return columns


def summary(module: PairModule, columns: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    return {module.variant: module.summarise(torch.tensor(columns[module.variant]), torch.tensor(columns["label"]))}


def described(corpus: PairCorpus) -> dict[str, Any]:
    """The keys of `results.json` that every run on pairs has, whatever it measures."""
    return {
        "sizes": {name: len(split) for name, split in corpus.splits.items()},
        "data": {name: split_digest(split) for name, split in corpus.splits.items()},
        "ood": {},
    }


def finish(run: Run, results: dict[str, Any], loggers: Sequence[Logger], step: int, settings: ReportSettings) -> None:
    """Log, report, write and print."""
    for logger in loggers:
        logger.log_metrics({"epoch": results["epoch"], **log_keys("transfer", results["transfer"])}, step=step)
        logger.save()
    page = write_own_report(run, results) if settings.enabled else None
    run.write_results(results)
    see = f"\nThe report, with pictures: {run.report}" if page else ""
    print(f"\n{transfer_text([Record(run, results)])}\nWritten to {run.path}{see}", flush=True)
    upload(loggers, page, {}, settings.upload_texts)


class PairResultsWriter(Finisher):
    def finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, data = cast(PairModule, pl_module), cast(PairData, trainer.datamodule)  # type: ignore[attr-defined]
        corpus, models = data.corpus, {module.variant: module.network}
        epoch = self.restore_best(trainer, module)
        tables = {name: scored(name, split, models, placement_of(trainer)) for name, split in corpus.held_out.items()}
        if not trainer.is_global_zero:
            return
        for name, columns in tables.items():
            self.run.write_scores(name, columns)
        self.run.write_split("train", corpus.train)
        transfer = {name: summary(module, tables[name]) for name in corpus.targets}
        results = self.header | described(corpus)
        results |= {
            "departures": self.header["departures"] + self.shortfalls(trainer, module),
            "test": {"accuracy": None, "macro_f1": None} | next(iter(transfer.values()))[module.variant],
            "transfer": transfer,
            "truncated": results["truncated"] | {name: int(table["truncated"].sum()) for name, table in tables.items()},
            "epoch": epoch,
            "steps": self.steps,
        }
        finish(self.run, results, trainer.loggers, max(trainer.global_step - 1, 0), self.reporting)
