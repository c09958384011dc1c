"""Runs sorted into experiments: only those of one recipe are ever averaged."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, NamedTuple

from lightning_ood.files import digest
from lightning_ood.report.document import Share
from lightning_ood.report.record import FinishedRun


def over_seeds(values: Sequence[float]) -> Share:
    return Share(fmean(values), deviation=stdev(values) if len(values) > 1 else None)


class Measured(NamedTuple):
    """One detector on some OOD sets: a run for each seed, with its metrics averaged over those sets."""

    runs: list[FinishedRun]
    metrics: dict[str, Share]


@dataclass
class Experiment:
    """The runs of one recipe, one for each seed.

    Attributes:
        number: What tables call it.
        changes: The settings that tell it from other experiments with its benchmark, backbone and variant.
    """

    runs: list[FinishedRun]
    number: int = 0
    changes: list[str] = field(default_factory=list)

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
        """The recipe under dotted keys. An ensemble has none."""
        if not (run := self.runs[0].run).started:
            return {}
        recipe = run.read_recipe()
        return _flat({key: recipe[key] for key in ("model", "trainer", "data")}) | {
            "ood": ",".join(recipe.get("ood", []))
        }

    @property
    def training(self) -> str:
        """Equal for experiments that train alike on different benchmarks."""
        by_benchmark = ("model.classes", "model.select_by", "data.benchmark", "data.classes", "data.splits", "ood")
        return digest(
            [self.model, {key: value for key, value in self.settings.items() if not key.startswith(by_benchmark)}]
        )

    def measured(self, sets: Sequence[str]) -> list[tuple[str, Measured]]:
        """Each detector on `sets`. `evaluate` can give one name to unlike things in two runs: those come apart."""
        alike: dict[tuple[str, str], list[FinishedRun]] = defaultdict(list)
        for run in self.runs:
            results = run.results
            for name, spec in results["detectors"].items() if set(sets) <= set(results["ood"]) else ():
                model = results.get("lm", {}).get("recipe") if "lm." in str(spec) else None
                alike[name, digest([spec, model, [results["data"][each] for each in sets]])].append(run)
        return [(name, Measured(runs, _metrics(runs, sets, name))) for (name, _), runs in alike.items()]


def _metrics(runs: Sequence[FinishedRun], sets: Sequence[str], detector: str) -> dict[str, Share]:
    rows = [[run.results["ood"][name][detector] for name in sets] for run in runs]
    return {key: over_seeds([fmean(row[key] for row in seed) for seed in rows]) for key in rows[0][0]}


def _flat(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def experiments_of(records: Iterable[FinishedRun]) -> tuple[list[Experiment], list[str]]:
    """The experiments, and a remark on each run that only repeats another's seed."""
    recipes: dict[str, list[FinishedRun]] = defaultdict(list)
    counted: dict[str, FinishedRun] = {}
    remarks = []
    for record in records:
        results = record.results
        models = [each for each in results.get("members", [results]) if each["seed"] is not None]
        draws = [digest([results["recipe"], each["recipe"], each["seed"]]) for each in models]
        if first := next((counted[draw] for draw in draws if draw in counted), None):
            shared = "shares a member with" if "members" in results else "has the recipe and seed of"
            remarks.append(f"{record.run.path} is left out: it {shared} {first.run.path}.")
        else:
            counted |= dict.fromkeys(draws, record)
            recipes[results["recipe"]].append(record)
    experiments = [Experiment(runs) for runs in recipes.values()]
    experiments.sort(key=lambda each: (each.results["benchmark"], each.model))
    for number, experiment in enumerate(experiments, start=1):
        experiment.number = number
        kind = experiment.results["benchmark"], experiment.model
        others = [each.settings for each in experiments if (each.results["benchmark"], each.model) == kind]
        experiment.changes = [
            f"{key} = {value}"
            for key, value in experiment.settings.items()
            if any(each.get(key) != value for each in others)
        ]
    return experiments, remarks


def departures_of(experiments: Iterable[Experiment]) -> dict[int, list[str]]:
    return {each.number: each.departures for each in experiments}
