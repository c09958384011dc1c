"""The paper's averages over benchmarks, and Figure 1."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lightning_ood.report import published
from lightning_ood.report.document import EXPERIMENT, Cell, Picture, Share, Table, share
from lightning_ood.report.drawing import COLOURS, GREY, MARKERS, PALE, WIDTH
from lightning_ood.report.experiments import Experiment, Measured, departures_of
from lightning_ood.report.words import LEGEND, METRICS, shown

_TITLES = {"nss": "NSS", "ss": "SS", "avg": "NSS and SS", "cross_task": "cross-task"}


@dataclass
class Average:
    """One way of training with one detector, over those benchmarks of a suite that have runs."""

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
        """Runs on different benchmarks are independent, so their variances add."""
        shares = [measured.metrics[metric] for _, measured in self.parts.values()]
        deviations = [each.deviation for each in shares if each.deviation is not None]
        deviation = math.hypot(*deviations) / len(shares) if len(deviations) == len(shares) else None
        return Share(fmean(each.value for each in shares), deviation=deviation)

    def theirs(self, metric: str) -> float | None:
        """The published figure for the same benchmarks."""
        if not self.missing and (printed := self.method.figure(self.suite, metric)) is not None:
            return printed
        figures = [value for name in self.parts if (value := self.method.figure(name, metric)) is not None]
        return fmean(figures) if len(figures) == len(self.parts) else None


def averages(experiments: Sequence[Experiment]) -> list[dict[str, Average]]:
    """For each way of training and detector, its average on each suite."""
    found: dict[tuple[str, str, str], dict[str, tuple[Experiment, Measured]]] = defaultdict(dict)
    for experiment in sorted(experiments, key=lambda each: (len(each.departures), -len(each.runs))):
        if sets := published.own_sets(experiment.results):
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


def parts(experiments: Sequence[Experiment]) -> Iterator[Table | Picture]:
    methods = averages(experiments)
    chosen = [method[suite] for suite in _TITLES for method in methods if suite in method]
    if not chosen:
        return
    # Figures compare only within a block of the same benchmarks.
    chosen.sort(key=lambda each: (list(_TITLES).index(each.suite), len(each.missing), each.missing))
    rows = list(map(_row, chosen))
    notes = [
        " ".join(LEGEND[:2]),
        "NSS is non-semantic shift (a new style), and SS semantic shift (new classes). A figure is the mean of the "
        "benchmarks' means over seeds, ± the deviation that one seed on each would have. Where several experiments "
        "train alike on one benchmark, the one with the fewest departures counts, and then the one with most seeds.",
        f"{published.NOTE} For an incomplete suite they cover the same benchmarks as ours.",
    ]
    departures = departures_of(experiment for average in chosen for experiment in average.experiments)
    yield Table("suites", "Averages over benchmarks", rows, notes, departures)
    if both := [(method["nss"], method["ss"]) for method in methods if "avg" in method]:
        yield _trade_off(both)


def _seeds(*chosen: Average) -> str:
    counts = sorted(len(measured.runs) for average in chosen for _, measured in average.parts.values())
    return "–".join(map(str, dict.fromkeys([counts[0], counts[-1]])))


def _row(average: Average) -> dict[str, Cell]:
    theirs = {f"Published {METRICS[key]}": share(average.theirs(key)) for key in ("auroc", "far95")}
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
        theirs = [100 * value for average in pair if (value := average.theirs("far95")) is not None]
        if len(theirs) == 2:
            axes.plot(*zip(ours, theirs, strict=True), color=PALE, linewidth=0.8, zorder=1)
            axes.plot(*theirs, **look, markersize=5, color=GREY, alpha=0.6, zorder=1)
        colour, incomplete = COLOURS[number % len(COLOURS)], any(average.missing for average in pair)
        [point] = axes.plot(
            *ours, **look, color=colour, markersize=8, markeredgewidth=1.6, fillstyle="none" if incomplete else "full"
        )
        first = pair[0].experiments[0]
        origin = f"{shown(first.model, 30)}; exp. {first.number}; " * several
        departs = " *" * any(each.departures for average in pair for each in average.experiments)
        entries.append((point, f"{shown(pair[0].detector, 30)} ({origin}seeds: {_seeds(*pair)}){departs}"))
    if theirs_for := {each.method.backbone for pair in pairs for each in pair if each.theirs("far95") is not None}:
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
