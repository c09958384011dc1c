"""The figures that Chen et al. (2023) print, and how they group their benchmarks.

`published.csv` has each figure once, from the first table that gives it. It leaves out Table 13's misprint for `md_ft`
on News Category.
"""

import csv
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from lightning_ood.catalogue.registry import BENCHMARKS
from lightning_ood.report.document import Cell, share
from lightning_ood.report.text import METRICS

_NSS, _SS = ("sst2", "imdb", "twitter", "jigsaw"), ("agnews", "news_category", "rostd", "clinc")
SUITES = {"nss": _NSS, "ss": _SS, "avg": _NSS + _SS, "cross_task": ("cross_task_sst2", "cross_task_20ng")}
NOTE = "Published figures are means of five runs in Chen et al. (2023), for the backbone named beside them."
BACKBONE = "Published for"


class Method(NamedTuple):
    """A row of the paper's tables."""

    backbone: str
    name: str

    def figure(self, benchmark: str, metric: str) -> float | None:
        """Return the published figure as a fraction. `benchmark` may also be a key of `SUITES`."""
        return _figures().get((*self, benchmark, metric))


@cache
def _figures() -> dict[tuple[str, ...], float]:
    with files(__package__).joinpath("published.csv").open(encoding="utf-8") as file:
        _, *rows = csv.reader(file)
    return {tuple(key): round(float(percent) / 100, 4) for *key, percent, _ in rows}


def method_of(results: Mapping[str, Any], detector: str | None) -> Method:
    """Return the paper's row to compare a detector with, or for None the classifier.

    A backbone that the paper lacks is compared with its main one.
    """
    if detector == "ppl":
        return Method("gpt2", detector)
    backbone, variant = results["backbone"].rpartition("/")[2], results["variant"]
    name = variant if detector is None else detector if variant == "ce" else f"{detector}+{variant}"
    return Method(backbone if any(key[0] == backbone for key in _figures()) else "roberta-base", name)


def cells(results: Mapping[str, Any], detector: str) -> dict[str, Cell]:
    """Return the columns of published figures for a detector, measured on the paper's OOD sets."""
    method = method_of(results, detector)
    found = {f"Published {METRICS[key]}": share(method.figure(results["benchmark"], key)) for key in ("auroc", "far95")}
    return {**found, BACKBONE: method.backbone} if any(found.values()) else {}


def paper_sets(results: Mapping[str, Any]) -> list[str]:
    """Return the OOD sets that the paper uses for this run's benchmark, if the run has them all."""
    benchmark = BENCHMARKS.get(results["benchmark"])
    has_all = benchmark and benchmark.published and set(benchmark.ood) <= set(results["ood"])
    return list(benchmark.ood) if benchmark and has_all else []


def sets_to_average(results: Mapping[str, Any]) -> list[list[str]]:
    """Return the OOD sets to show a mean of: the paper's, or else all of them if there are more than two."""
    own, sets = paper_sets(results), list(results["ood"])
    return [own] if len(own) > 1 else [sets] if len(sets) > 2 else []


def source_note(rows: Sequence[Mapping[str, Cell]]) -> list[str]:
    """Return the note that credits the paper, if any row has a published figure."""
    return [NOTE] if any(row.get(BACKBONE) for row in rows) else []
