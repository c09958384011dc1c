"""Pictures of how the metrics change during training."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lightning_ood.report.document import Picture
from lightning_ood.report.drawing import COLOURS, GREY, WIDTH, dotted_line, facets, legend
from lightning_ood.report.record import Curve, FinishedRun
from lightning_ood.report.text import counted

_PROBES = {"sentlen": "SentLen", "bshift": "BShift"}
_SAMPLED = "All come from fixed samples, and so are noisier than the final figures."


def pictures(record: FinishedRun) -> Iterator[Picture]:
    if any(key.startswith(("track/", "probe/")) for key in record.history):
        yield _training_picture(record)
    tracked = [name for name in record.detectors if _aurocs(record, name)]
    if tracked:
        figure, plots = facets(tracked, "epoch", "AUROC (%)", sharex=True, sharey=True)
        entries: dict[str, Artist] = {}
        for name, axes in zip(tracked, plots, strict=True):
            for ood, curve in _aurocs(record, name).items():
                entries[ood] = _plot(axes, [curve], record.ood_sets.index(ood))
            _percent_by_epoch(axes)
        legend(figure, entries)
        yield Picture("tracking", "Each detector during training", f"AUROC against each OOD set. {_SAMPLED}", figure)


def across_seeds(groups: Mapping[str, Sequence[FinishedRun]]) -> Iterator[Picture]:
    """Draw the paper's Figure 3 for each named group of runs."""
    groups = {
        f"{name}, {counted(len(comparable), 'seed')}": comparable
        for name, runs in groups.items()
        if (comparable := _comparable_runs(runs))
    }
    if not groups:
        return
    figure, plots = facets(list(groups), "epoch", "%", sharey=True)
    entries: dict[str, Artist] = {}
    for runs, axes in zip(groups.values(), plots, strict=True):
        entries |= _plot_training_curves(axes, runs)
    legend(figure, entries)
    caption = (
        "Means over each experiment's seeds that tracked and probed alike, with a band of one standard deviation. "
        f"Derived probes have hollow marks. {_SAMPLED}"
    )
    yield Picture("dynamics", "The course of training", caption, figure)


def _comparable_runs(runs: Sequence[FinishedRun]) -> list[FinishedRun]:
    """Return the largest group of runs with the same tracking sample and probes, which the recipe does not fix."""
    kinds: dict[str, list[FinishedRun]] = defaultdict(list)
    for run in runs:
        if "track/accuracy" in run.history:
            kinds[str([set(run.history["track/texts"].values()), run.results.get("probes")])].append(run)
    return max(kinds.values(), key=len, default=[])


def _training_picture(record: FinishedRun) -> Picture:
    drifts = {key.removeprefix("cka/"): curve for key, curve in record.history.items() if key.startswith("cka/")}
    figure = Figure((WIDTH, 4.2))
    left, *right = figure.subfigures(1, 2, False, width_ratios=(3, 2)).flat if drifts else [figure]
    axes = left.subplots()
    axes.set(xlabel="epoch", ylabel="%")
    entries = _plot_training_curves(axes, [record])
    if epoch := record.results.get("epoch"):
        entries["the selected epoch"] = axes.axvline(epoch, color=GREY, linewidth=0.8)
    left.legend(list(entries.values()), list(entries), loc="outside upper center", ncols=2, handlelength=3)
    caption = "Epoch 0 is the model before training."
    if probes := record.results.get("probes"):
        origin = "SentEval's" if probes["source"] == "senteval" else "derived from the training texts"
        sizes = " and ".join(dict.fromkeys(f"{splits['test']:,}" for splits in probes["sizes"].values()))
        caption += (
            " A probe's accuracy shows how well a sentence's length (SentLen) or a swap of two words (BShift) can be "
            f"read from the features. The tasks are {origin}, with {sizes} test sentences."
        )
    for part in right:
        axes = part.subplots()
        handles = [_plot(axes, [curve], number, scale=1) for number, curve in enumerate(drifts.values())]
        axes.set(xlabel="epoch", ylabel="CKA with the pre-trained features")
        axes.set_ylim(min(axes.get_ylim()[0], -0.03), 1.03)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        part.legend(handles, list(drifts), loc="outside upper center", ncols=2, handlelength=3)
        caption += " CKA is 1 while the features of the test texts keep their pre-trained geometry."
    return Picture("dynamics", "The course of training", f"{caption} {_SAMPLED}", figure)


def _plot_training_curves(axes: Axes, runs: Sequence[FinishedRun]) -> dict[str, Artist]:
    def curves(key: str) -> list[Curve]:
        return [run.history[key] for run in runs if key in run.history]

    entries: dict[str, Artist] = {}
    if accuracy := curves("track/accuracy") or curves("val/accuracy"):
        entries["accuracy"] = _plot(axes, accuracy, 0)
    if detector := next((name for name in ("md_ft", *runs[0].detectors) if _aurocs(runs[0], name)), None):
        found = [list(sets.values()) for run in runs if (sets := _aurocs(run, detector))]
        means = [{epoch: fmean(curve[epoch] for curve in sets) for epoch in sets[0]} for sets in found]
        label = f"AUROC of {detector} (mean of the OOD sets)" if len(found[0]) > 1 else f"AUROC of {detector}"
        entries[label] = _plot(axes, means, 1)
    chance: dict[str, Artist] = {}
    for number, (task, title) in enumerate(_PROBES.items(), start=2):
        if accuracies := curves(f"probe/{task}"):
            derived = (runs[0].results.get("probes") or {}).get("source") == "derived"
            line = entries[f"{title} probe (derived)" if derived else f"{title} probe"] = _plot(
                axes, accuracies, number
            )
            line.set(markerfacecolor="white" if derived else COLOURS[number], markersize=5)
            level = fmean(curves(f"probe/{task}_chance")[0].values())
            axes.axhline(100 * level, color=COLOURS[number], linewidth=1, linestyle=":")
            chance = {"a probe's chance level": Line2D([], [], color=GREY, linewidth=1, linestyle=":")}
    _percent_by_epoch(axes)
    return entries | chance


def _aurocs(record: FinishedRun, detector: str) -> dict[str, Curve]:
    keys = {name: f"track/{name}/{detector}/auroc" for name in record.ood_sets}
    return {name: record.history[key] for name, key in keys.items() if key in record.history}


def _plot(axes: Axes, curves: Sequence[Curve], number: int, scale: int = 100) -> Artist:
    """Plot the mean of the curves, at the epochs that they all have."""
    epochs = sorted(set(curves[0]).intersection(*curves))
    values = scale * np.array([[curve[epoch] for epoch in epochs] for curve in curves])
    look = dotted_line(number, len(epochs))
    if len(curves) > 1:
        mean, deviation = values.mean(0), values.std(0, ddof=1)
        axes.fill_between(epochs, mean - deviation, mean + deviation, color=look["color"], alpha=0.18, linewidth=0)
    return axes.plot(epochs, values.mean(0), **look)[0]


def _percent_by_epoch(axes: Axes) -> None:
    axes.set_ylim(-3, 103)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
