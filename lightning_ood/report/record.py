"""Finished runs as reports read them, and their grouping into experiments. Only runs of one recipe are averaged."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_ood.errors import UserError
from lightning_ood.files import digest
from lightning_ood.guard.audit import metrics_by_set
from lightning_ood.report.document import FromData, Share, from_data
from lightning_ood.report.text import GUARD, detector_of, guard_row, texts_behind, with_guard
from lightning_ood.runs.directory import Run
from lightning_ood.scoring.presets import PAPER_PRESETS

Values = NDArray[np.float64]
Curve = dict[float, float]  # by epoch


@dataclass
class FinishedRun:
    """A run with its results, which are passed in because `fit` writes its report before `results.json`."""

    run: Run
    results: Mapping[str, Any]

    @property
    def detectors(self) -> list[str]:
        return list(self.results["detectors"])

    @property
    def guard_detector(self) -> str | None:
        return detector_of(guard) if (guard := self.results.get("guard")) else None

    @property
    def guard_identity(self) -> str:
        """Tells apart the guards of runs that have one recipe, which leaves the guard out."""
        guard = self.results.get("guard") or {}
        return digest(
            [self.guard_detector, None if guard.get("detector") in ("auto", *PAPER_PRESETS) else guard.get("settings")]
        )

    @property
    def ood_sets(self) -> list[str]:
        return list(self.results["ood"])

    @property
    def departures(self) -> dict[None, list[str]]:
        """The run's departures, in the form that a `Table` takes."""
        return {None: self.results["departures"]}

    @cached_property
    def ood(self) -> dict[str, dict[str, dict[str, float]]]:
        """The metrics by OOD set and detector, with the guard's. Where a run did not store those, its scores tell."""
        guard = self.results.get("guard")
        return with_guard(self.results, guard.get("ood") or metrics_by_set(self.tables) if guard else {})

    def class_cell(self, name: str | None) -> FromData | None:
        """Return a class's name. Its stand-in is its position in the run's `classes`."""
        if name is None:
            return None
        classes = self.results["classes"]
        return from_data(name, f"class {classes.index(name)}" if name in classes else "another class")

    def mean(self, detector: str, metric: str) -> float:
        """Return a detector's metric, averaged over the OOD sets."""
        return fmean(rows[detector][metric] for rows in self.ood.values())

    @cached_property
    def tables(self) -> dict[str, dict[str, list[Any]]]:
        """The per-text columns of the test split and each OOD set."""
        return {name: self.run.read_scores(name) for name in ("test", *self.ood_sets)}

    def scores(self, column: str) -> dict[str, Values]:
        """Return one per-text column, for each set that has it."""
        return {name: np.array(table[column]) for name, table in self.tables.items() if column in table}

    @cached_property
    def history(self) -> dict[str, Curve]:
        """The curve by epoch of each metric that was logged during training."""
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


def over_seeds(values: Sequence[float], texts: int | None = None) -> Share:
    return Share(fmean(values), deviation=stdev(values) if len(values) > 1 else None, texts=texts)


class Measured(NamedTuple):
    """One detector on some OOD sets: a run for each seed, with its metrics averaged over those sets."""

    runs: list[FinishedRun]
    metrics: dict[str, Share]


@dataclass
class Experiment:
    """The runs of one recipe, one for each seed.

    Attributes:
        number: Its number in the tables.
        changes: The settings that tell it from other experiments with its benchmark, backbone and variant.
        other_guards: Runs that repeat the model of one of `runs`, with another guard. Only their guards count.
    """

    runs: list[FinishedRun]
    number: int = 0
    changes: list[str] = field(default_factory=list)
    other_guards: list[FinishedRun] = field(default_factory=list)

    @property
    def results(self) -> Mapping[str, Any]:
        return self.runs[0].results

    @property
    def model(self) -> str:
        return ", ".join(filter(None, [self.results["backbone"].rpartition("/")[2], self.results["variant"]]))

    @property
    def departures(self) -> list[str]:
        return list(dict.fromkeys(note for run in self.runs for note in run.results["departures"]))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The recipe, flattened to dotted keys. It is empty for an ensemble."""
        if not (run := self.runs[0].run).started:
            return {}
        recipe = run.read_recipe()
        settings = _flat({key: recipe[key] for key in ("model", "trainer", "data")})
        return settings | {"ood": ",".join(recipe.get("ood", []))}

    @property
    def training(self) -> str:
        """A hash that is equal for experiments with the same training on different benchmarks."""
        by_benchmark: tuple[str, ...] = (
            "model.classes",
            "model.select_by",
            "data.benchmark",
            "data.classes",
            "data.splits",
            "ood",
        )
        by_benchmark += ("data.draw",)
        settings = {key: value for key, value in self.settings.items() if not key.startswith(by_benchmark)}
        return digest([self.model, settings])

    def measured(self, sets: Sequence[str]) -> list[tuple[str, Measured]]:
        """Return each detector's metrics on `sets`. Detectors that share only a name are kept apart."""
        groups: dict[tuple[str, str], list[FinishedRun]] = defaultdict(list)
        for run in self.runs:
            results = run.results
            for name, spec in results["detectors"].items() if set(sets) <= set(results["ood"]) else ():
                model = results.get("lm", {}).get("recipe") if "lm." in str(spec) else None
                groups[name, digest([spec, model, [results["data"][each] for each in sets]])].append(run)
        return [(name, _measured(runs, sets, name)) for (name, _), runs in groups.items()]

    def guards_measured(self, sets: Sequence[str]) -> list[tuple[str, Measured]]:
        """Return the stored metrics of the guards that have a row of their own. Runs may differ in their guards."""
        groups: dict[tuple[str, str], list[FinishedRun]] = defaultdict(list)
        runs = self.runs + self.other_guards
        differ = len({run.guard_detector for run in runs} - {None}) > 1
        for run in runs:
            guard = run.results.get("guard") or {}
            if set(sets) <= set(guard.get("ood", {})) and (differ or guard_row(run.results) == GUARD):
                content = [run.results["data"][each] for each in sets]
                name = f"{GUARD}: {run.guard_detector}" if differ else GUARD
                groups[name, digest([run.guard_identity, content])].append(run)
        return [(name, _measured(runs, sets, guard_row(runs[0].results))) for (name, _), runs in groups.items()]


def _measured(runs: list[FinishedRun], sets: Sequence[str], detector: str) -> Measured:
    stored = [with_guard(run.results, (run.results.get("guard") or {}).get("ood", {})) for run in runs]
    rows, texts = [[ood[name][detector] for name in sets] for ood in stored], texts_behind(runs[0].results, sets)
    means = {key: [fmean(row[key] for row in seed) for seed in rows] for key in rows[0][0]}
    return Measured(runs, {key: over_seeds(values, texts) for key, values in means.items()})


def _flat(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def experiments_of(records: Iterable[FinishedRun]) -> tuple[list[Experiment], list[str]]:
    """Group runs into experiments. Also return a remark on each run that is left out for repeating a seed."""
    recipes: dict[str, list[FinishedRun]] = defaultdict(list)
    counted: dict[str, FinishedRun] = {}
    other_guards: dict[str, list[FinishedRun]] = defaultdict(list)
    guards: set[str] = set()
    remarks = []
    for record in records:
        results = record.results
        models = [each for each in results.get("members", [results]) if each["seed"] is not None]
        identities = [digest([results["recipe"], each["recipe"], each["seed"]]) for each in models]
        first = next((counted[identity] for identity in identities if identity in counted), None)
        has_new_guard = record.guard_detector and digest([identities, record.guard_identity]) not in guards
        guards.add(digest([identities, record.guard_identity]))
        if first and has_new_guard:
            other_guards[results["recipe"]].append(record)
        elif first:
            shared = "shares a member with" if "members" in results else "has the recipe and seed of"
            remarks.append(f"{record.run.path} is left out: it {shared} {first.run.path}.")
        else:
            counted |= dict.fromkeys(identities, record)
            recipes[results["recipe"]].append(record)
    experiments = [Experiment(runs, other_guards=other_guards[recipe]) for recipe, runs in recipes.items()]
    experiments.sort(key=lambda each: (each.results["benchmark"], each.model))
    for number, experiment in enumerate(experiments, start=1):
        experiment.number = number
        kind = experiment.results["benchmark"], experiment.model
        others = [each.settings for each in experiments if (each.results["benchmark"], each.model) == kind]
        experiment.changes = [
            f"{key} = {value}"
            for key, value in experiment.settings.items()
            if any(each.get(key) != value for each in others)
            and not ("data.draw" in experiment.settings and key.startswith(("data.classes", "data.splits")))
        ]
    return experiments, remarks


def departures_of(experiments: Iterable[Experiment]) -> dict[int, list[str]]:
    return {each.number: each.departures for each in experiments}
