"""A finished run's tables and pictures, for wandb."""

import io
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
from pytorch_lightning.loggers import Logger, WandbLogger

from lightning_ood.loggers.wandb_runs import without_class_names
from lightning_ood.report.document import FromData, Picture, Report, Table
from lightning_ood.report.drawing import rendered
from lightning_ood.report.export import fields
from lightning_ood.scoring.evaluation import Scores

log = logging.getLogger(__name__)


def upload(loggers: Sequence[Logger], report: Report | None, scores: Scores, with_texts: bool) -> None:
    """Log `plots/<name>`, `tables/<name>` and `scores/<detector>/<set>`. A failure does not fail a finished run."""
    for logger in loggers:
        try:
            if report and isinstance(logger, WandbLogger):
                logger.experiment.log(_media(report, scores, with_texts))
        except Exception as error:
            log.warning("wandb did not get the report's tables and pictures (%s: %s).", type(error).__name__, error)


def _without_data(part: Table | Picture) -> Table | Picture:
    """Put stand-ins in the place of all that quotes the data. A picture is changed in place."""
    if isinstance(part, Picture):
        for label, stand_in in part.stand_ins.items():
            label.set_text(stand_in)
        return part
    rows = [
        {key: cell.stand_in if isinstance(cell, FromData) else cell for key, cell in row.items()} for row in part.rows
    ]
    departures = {number: without_class_names(notes) for number, notes in part.departures.items()}
    return replace(part, rows=rows, departures=departures)


def _media(report: Report, scores: Scores, with_texts: bool) -> dict[str, Any]:
    import wandb

    media: dict[str, Any] = {}
    for part in report.parts if with_texts else map(_without_data, report.parts):
        if isinstance(part, Picture):
            image = PIL.Image.open(io.BytesIO(rendered(part.figure, "png")))
            media[f"plots/{part.name}"] = wandb.Image(image, caption=part.caption)
        else:
            header, values = fields(part)
            plain = [[str(cell) if isinstance(cell, FromData) else cell for cell in row] for row in values]
            media[f"tables/{part.name}"] = wandb.Table(columns=list(header), data=plain)
    for detector in scores.get("test", {}):
        sets = {name: columns[detector].numpy() for name, columns in scores.items()}
        edges = np.linspace(min(map(np.min, sets.values())), max(map(np.max, sets.values())), 65)  # The same for all.
        for name, found in sets.items():
            media[f"scores/{detector}/{name}"] = wandb.Histogram(np_histogram=np.histogram(found, edges))
    return media
