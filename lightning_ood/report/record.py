"""A finished run, read for a report."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_ood.errors import UserError
from lightning_ood.runs.directory import Run

Values = NDArray[np.float64]
Curve = dict[float, float]  # by epoch


@dataclass
class FinishedRun:
    """`results` are given apart from `run`, since `fit` writes its report before `results.json`."""

    run: Run
    results: Mapping[str, Any]

    @property
    def detectors(self) -> list[str]:
        return list(self.results["detectors"])

    @property
    def ood_sets(self) -> list[str]:
        return list(self.results["ood"])

    @property
    def departures(self) -> dict[None, list[str]]:
        """As a table takes them."""
        return {None: self.results["departures"]}

    def mean(self, detector: str, metric: str) -> float:
        """Over the OOD sets."""
        return fmean(rows[detector][metric] for rows in self.results["ood"].values())

    @cached_property
    def tables(self) -> dict[str, dict[str, list[Any]]]:
        """The per-text columns of the test split and each OOD set."""
        return {name: self.run.read_scores(name) for name in ("test", *self.ood_sets)}

    def scores(self, column: str) -> dict[str, Values]:
        """One column, of each set that has it."""
        return {name: np.array(table[column]) for name, table in self.tables.items() if column in table}

    @cached_property
    def history(self) -> dict[str, Curve]:
        """What was logged by epoch, by key."""
        curves: dict[str, Curve] = {}
        if not self.run.metrics.is_file():
            return curves
        try:
            with self.run.metrics.open(encoding="utf-8", newline="") as file:
                for row in csv.DictReader(file):
                    for key, value in row.items():
                        if value and key.startswith(("track/", "probe/", "cka/", "val/")):
                            curves.setdefault(key, {})[float(row["epoch"])] = float(value)
        except (OSError, ValueError, KeyError, AttributeError, csv.Error) as error:
            raise UserError(
                f"Cannot read {self.run.metrics}: {error}. Restore it, or remove it for a report without the curves."
            ) from error
        return curves
