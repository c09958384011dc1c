"""The report on several runs, with the paper's averages over benchmarks and its Figure 1."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lightning_ood.report import dynamics, glossary, open_intent, published
from lightning_ood.report.document import EXPERIMENT, Cell, Picture, Report, Share, Table, share
from lightning_ood.report.drawing import COLOURS, GREY, MARKERS, PALE, WIDTH, style
from lightning_ood.report.record import Experiment, FinishedRun, Measured, departures_of, experiments_of, over_seeds
from lightning_ood.report.text import LEGEND, METRICS, counted, shown

_SPREAD = "A figure is the mean over the seeds ± their standard deviation, which one seed does not have."
_TEST = {"accuracy": "Accuracy", "macro_f1": "Macro F1"}


def report_on(records: Sequence[FinishedRun]) -> Report:
    experiments, omissions = experiments_of(records)
    curves = {f"{each.number}: {each.results['benchmark']}": each.runs for each in experiments}
    with style():
        parts = [*_suite_parts(experiments), *open_intent.tables(experiments)]
        parts += [*_benchmarks(experiments), *dynamics.across_seeds(curves)]
    runs = sum(len(each.runs + each.other_guards) for each in experiments)
    benchmarks = list(dict.fromkeys(each.results["benchmark"] for each in experiments))
    counts = counted(runs, "run"), counted(len(experiments), "experiment"), counted(len(benchmarks), "benchmark")
    headline = "{} of {} on {}.".format(*counts)
    parts = [_overview(experiments), *parts, _runs(experiments)]
    return Report(", ".join(benchmarks), headline, parts, omissions=omissions)


def _overview(experiments: Sequence[Experiment]) -> Table:
    rows: list[dict[str, Cell]] = []
    for experiment in experiments:
        results = experiment.results
        method = published.method_of(results, None)
        benchmark = {"cross_task_sst2": "sst2"}.get(results["benchmark"], results["benchmark"])  # One classifier.
        row: dict[str, Cell] = {EXPERIMENT: experiment.number, "Benchmark": results["benchmark"]}
        row |= {"Model": experiment.model, "Differs by": "; ".join(experiment.changes), "Seeds": len(experiment.runs)}
        for key, title in _TEST.items():
            values = [run.results["test"][key] for run in experiment.runs]
            row[title] = None if None in values else over_seeds(values, results["sizes"]["test"])
        theirs = {
            f"Published {name}": share(method.figure(benchmark, key)) if row["Accuracy"] else None
            for key, name in {"accuracy": "accuracy", "macro_f1": "F1"}.items()
        }
        rows.append({**row, **theirs, published.BACKBONE: method.backbone if any(theirs.values()) else None})
    notes = [f"An experiment is the runs of one recipe. Figures are percentages. {_SPREAD}"]
    return Table("experiments", "Experiments", rows, [*notes, *published.source_note(rows)], departures_of(experiments))


def _benchmarks(experiments: Sequence[Experiment]) -> Iterator[Table]:
    names: set[str] = set()
    for benchmark in dict.fromkeys(each.results["benchmark"] for each in experiments):
        own = [each for each in experiments if each.results["benchmark"] == benchmark]
        if rows := [row for experiment in own for row in _rows(experiment)]:
            name = "detectors_" + re.sub(r"[^a-z0-9_-]", "_", benchmark.lower())[:60]
            names.add(name := f"{name}_{own[0].number}" if name in names else name)
            notes = [" ".join(LEGEND), _SPREAD, *published.source_note(rows)]
            yield Table(name, f"Detectors on {benchmark}", rows, notes, departures_of(own), "AUROC", _terms(own, rows))


def _terms(experiments: Sequence[Experiment], rows: Sequence[dict[str, Cell]]) -> dict[str, str]:
    return glossary.terms(
        [run.results for each in experiments for run in each.runs + each.other_guards],
        [row["Detector"] for row in rows],
    )


def _rows(experiment: Experiment) -> Iterator[dict[str, Cell]]:
    results = experiment.results
    single = [[name] for name in dict.fromkeys(name for run in experiment.runs for name in run.ood_sets)]
    for sets in single + published.sets_to_average(results):
        found = experiment.guards_measured(sets) + experiment.measured(sets)
        for detector, measured in found:
            is_ambiguous = sum(name == detector for name, _ in found) > 1
            yield {
                EXPERIMENT: experiment.number,
                "Model": experiment.model,
                "OOD set": sets[0] if len(sets) == 1 else f"mean of {len(sets)} sets",
                "Detector": detector,
                "As defined in": str(measured.runs[0].run.path) if is_ambiguous else None,
                "Seeds": len(measured.runs),
                **{METRICS[key]: measured.metrics[key] for key in ("auroc", "far95", "frr95")},
                **(published.cells(results, detector) if sets == published.paper_sets(results) else {}),
            }


def _runs(experiments: Sequence[Experiment]) -> Table:
    rows: list[dict[str, Cell]] = []
    for experiment in experiments:
        for record in experiment.runs + experiment.other_guards:
            row: dict[str, Cell] = {EXPERIMENT: experiment.number, "Seed": record.results["seed"]}
            row |= {"Folder": str(record.run.path), "Recipe": record.results["recipe"]}
            accuracy = share(record.results["test"]["accuracy"]) if experiment.other_guards else None
            rows.append({**row, "Guard's detector": record.guard_detector, "Accuracy": accuracy})
    return Table("runs", "Runs", rows)


_TITLES = {"nss": "NSS", "ss": "SS", "avg": "NSS and SS", "cross_task": "cross-task"}


@dataclass
class Average:
    """The mean result of one training recipe and one detector, over those benchmarks of a suite that have runs."""

    suite: str
    detector: str
    parts: dict[str, tuple[Experiment, Measured]]  # by benchmark

    @property
    def experiments(self) -> list[Experiment]:
        return [experiment for experiment, _ in self.parts.values()]

    @property
    def missing(self) -> list[str]:
        return [name for name in published.SUITES[self.suite] if name not in self.parts]

    @property
    def method(self) -> published.Method:
        return published.method_of(self.experiments[0].results, self.detector)

    def figure(self, metric: str) -> Share:
        """Return the mean over the benchmarks. Their runs are independent, so their variances add."""
        shares = [measured.metrics[metric] for _, measured in self.parts.values()]
        deviations = [each.deviation for each in shares if each.deviation is not None]
        deviation = math.hypot(*deviations) / len(shares) if len(deviations) == len(shares) else None
        return Share(fmean(each.value for each in shares), deviation=deviation)

    def published_figure(self, metric: str) -> float | None:
        """Return the paper's figure for the same benchmarks, if it has one."""
        if not self.missing and (printed := self.method.figure(self.suite, metric)) is not None:
            return printed
        figures = [value for name in self.parts if (value := self.method.figure(name, metric)) is not None]
        return fmean(figures) if len(figures) == len(self.parts) else None


def _averages(experiments: Sequence[Experiment]) -> list[dict[str, Average]]:
    """Return the average on each suite, for each training recipe and detector."""
    found: dict[tuple[str, str, str], dict[str, tuple[Experiment, Measured]]] = defaultdict(dict)
    for experiment in sorted(experiments, key=lambda each: (len(each.departures), -len(each.runs))):
        if sets := published.paper_sets(experiment.results):
            for detector, measured in sorted(experiment.measured(sets), key=lambda pair: -len(pair[1].runs)):
                spec = str(measured.runs[0].results["detectors"][detector])
                parts = found[experiment.training, detector, spec]
                parts.setdefault(experiment.results["benchmark"], (experiment, measured))
    methods = []
    for (_, detector, _), parts in found.items():
        suites = {
            suite: Average(suite, detector, {name: parts[name] for name in names if name in parts})
            for suite, names in published.SUITES.items()
            if parts.keys() & set(names)
        }
        if not {"nss", "ss"} <= set(suites):
            suites.pop("avg", None)
        methods.append(suites)
    return methods


def _suite_parts(experiments: Sequence[Experiment]) -> Iterator[Table | Picture]:
    methods = _averages(experiments)
    chosen = [method[suite] for suite in _TITLES for method in methods if suite in method]
    if not chosen:
        return
    # Figures compare only within a block of the same benchmarks.
    chosen.sort(key=lambda each: (list(_TITLES).index(each.suite), len(each.missing), each.missing))
    rows = list(map(_suite_row, chosen))
    notes = [
        " ".join(LEGEND[:2]),
        "NSS is non-semantic shift (a new style), and SS semantic shift (new classes). A figure is the mean of the "
        "benchmarks' means over seeds, ± the deviation that one seed on each would have. Where several experiments "
        "train alike on one benchmark, the one with the fewest departures counts, and then the one with most seeds.",
        f"{published.NOTE} For an incomplete suite they cover the same benchmarks as ours.",
    ]
    departures = departures_of(experiment for average in chosen for experiment in average.experiments)
    yield Table("suites", "Averages over benchmarks", rows, notes, departures, "AUROC", _terms(experiments, rows))
    if both := [(method["nss"], method["ss"]) for method in methods if "avg" in method]:
        yield _trade_off(both)


def _seeds(*chosen: Average) -> str:
    counts = sorted(len(measured.runs) for average in chosen for _, measured in average.parts.values())
    return "–".join(map(str, dict.fromkeys([counts[0], counts[-1]])))


def _suite_row(average: Average) -> dict[str, Cell]:
    theirs = {f"Published {METRICS[key]}": share(average.published_figure(key)) for key in ("auroc", "far95")}
    covered = f"{len(average.parts)} of {len(average.parts) + len(average.missing)}"
    return {
        "Suite": _TITLES[average.suite],
        "Benchmarks": f"incomplete, {covered}" if average.missing else covered,
        "Has": ", ".join(average.parts) if average.missing else None,
        "Model": average.experiments[0].model,
        EXPERIMENT: ", ".join(map(str, sorted(each.number for each in average.experiments))),
        "Detector": average.detector,
        "Seeds": _seeds(average),
        **{METRICS[key]: average.figure(key) for key in ("auroc", "far95")},
        **theirs,
        published.BACKBONE: average.method.backbone if any(theirs.values()) else None,
    }


def _trade_off(pairs: Sequence[tuple[Average, Average]]) -> Picture:
    figure = Figure((WIDTH, max(5.4, 0.23 * len(pairs) + 1.4)))
    axes = figure.subplots()
    entries: list[tuple[Artist, str]] = []
    several = len({pair[0].experiments[0].training for pair in pairs}) > 1
    for number, pair in enumerate(pairs):
        ours = [100 * average.figure("far95").value for average in pair]
        look: dict[str, Any] = {"marker": MARKERS[number % len(MARKERS)], "linestyle": ""}
        theirs = [100 * value for average in pair if (value := average.published_figure("far95")) is not None]
        if len(theirs) == 2:
            axes.plot(*zip(ours, theirs, strict=True), color=PALE, linewidth=0.8, zorder=1)
            axes.plot(*theirs, **look, markersize=5, color=GREY, alpha=0.6, zorder=1)
        colour, incomplete = COLOURS[number % len(COLOURS)], any(average.missing for average in pair)
        [point] = axes.plot(
            *ours, **look, color=colour, markersize=8, markeredgewidth=1.6, fillstyle="none" if incomplete else "full"
        )
        first = pair[0].experiments[0]
        origin = f"{shown(first.model, 30)}; exp. {first.number}; " if several else ""
        departs = " *" if any(each.departures for average in pair for each in average.experiments) else ""
        entries.append((point, f"{shown(pair[0].detector, 30)} ({origin}seeds: {_seeds(*pair)}){departs}"))
    if theirs_for := {
        each.method.backbone for pair in pairs for each in pair if each.published_figure("far95") is not None
    }:
        sample = Line2D([], [], color=GREY, alpha=0.6, marker="o", linewidth=0.8)
        entries.append((sample, f"published, for {' or '.join(sorted(theirs_for))}"))
    if any(average.missing for pair in pairs for average in pair):
        entries.append((Line2D([], [], linestyle=""), "hollow: not all benchmarks"))
    if any(label.endswith("*") for _, label in entries):
        entries.append((Line2D([], [], linestyle=""), "* departs from the paper's recipe"))
    axes.set(xlabel="FAR95 under non-semantic shift (%)", ylabel="FAR95 under semantic shift (%)", aspect=1)
    axes.set(xlim=(-3, 103), ylim=(-3, 103))
    axes.legend(*zip(*entries, strict=True), loc="upper left", bbox_to_anchor=(1.03, 1))
    caption = (
        "Nearer the bottom left is better. A hollow mark stands on an incomplete suite. A grey line leads to the "
        "published figure for the same benchmarks."
    )
    return Picture("trade_off", "New styles against new classes", caption, figure)
