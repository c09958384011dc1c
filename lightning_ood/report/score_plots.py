"""Pictures of a run's texts: each detector's scores, and a t-SNE of the features (the paper's Figure 2)."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.manifold import TSNE
from sklearn.metrics import roc_curve

from lightning_ood.encoders.cache import read_features
from lightning_ood.encoders.pooling import POOLINGS
from lightning_ood.report.document import Picture
from lightning_ood.report.drawing import COLOURS, GREY, MARKERS, PALE, WIDTH, facets, legend, line
from lightning_ood.report.record import FinishedRun, Values
from lightning_ood.report.text import GUARD, MIX, counted, decimals, shown, texts_behind

_SCORE = "score (higher is more unfamiliar; the axis is squeezed far from the test texts' median)"
_BINS, _POINTS = 36, 400


def pictures(record: FinishedRun) -> Iterator[Picture]:
    scores = {name: record.scores(name) for name in record.detectors}
    if record.results.get("guard"):
        own = record.scores("ood_score")
        others = {name: sets for name, sets in scores.items() if not np.array_equal(sets["test"], own["test"])}
        scores = {f"{GUARD} ({shown(record.results['guard']['detector'], 12)})": own} | others
    yield _histograms(record, scores)
    if record.ood_sets:
        yield _roc_curves(record, scores)
    if {"label", "prediction"} <= set(record.tables["test"]):
        yield _coverage(record, scores)


def threshold(inside: Values) -> float:
    """Return the highest score that FAR95 accepts."""
    return float(np.sort(inside)[-(-95 * len(inside) // 100) - 1])


def coverage(scores: Values, right: NDArray[np.bool_]) -> tuple[Values, Values]:
    """Return the share of texts accepted at each threshold, and the accuracy on them. Ties are accepted together.

    >>> [part.tolist() for part in coverage(np.array([3, 1, 1, 2]), np.array([False, True, False, True]))]
    [[0.5, 0.75, 1.0], [0.5, 0.6666666666666666, 0.5]]
    """
    _, ranks, counts = np.unique(scores, return_inverse=True, return_counts=True)
    return counts.cumsum() / len(scores), np.bincount(ranks, weights=right).cumsum() / counts.cumsum()


def _histograms(record: FinishedRun, scores: Mapping[str, Mapping[str, Values]]) -> Picture:
    figure, plots = facets(list(scores), _SCORE, "share of each set's texts", tall=1.8)
    caption = "A text to the right of the threshold is rejected. It accepts 95% of the test texts"
    for (name, sets), axes in zip(scores.items(), plots, strict=True):
        limit = threshold(sets["test"])
        if name.startswith(GUARD):
            alpha, p_values = record.results["guard"]["alpha"], record.scores("p_value")
            everything = np.concatenate(list(sets.values()))
            accepted = everything[np.concatenate(list(p_values.values())) > alpha]
            limit = accepted.max() if len(accepted) else everything.min()
            caption += f", except the guard's, which comes from its calibration texts at α = {alpha:g}"
        entries = _histogram(axes, sets, limit, record.ood_sets)
    legend(figure, entries)
    return Picture("histograms", "Scores", f"{caption}.", figure)


def _histogram(axes: Axes, sets: Mapping[str, Values], limit: float, order: list[str]) -> dict[str, Artist]:
    # OOD distances can be a hundred times the test texts', which a linear axis would press into one bar.
    low, centre, high = np.quantile(sets["test"], [0.1, 0.5, 0.9])
    unit = (high - low) / 2 or np.ptp(np.concatenate(list(sets.values()))) or 1.0
    placed = {name: np.arcsinh((values - centre) / unit) for name, values in sets.items()}
    bins = int(np.clip(1.2 * np.sqrt(len(sets["test"])), 10, _BINS))
    edges = np.histogram_bin_edges(np.concatenate(list(placed.values())), bins)
    entries: dict[str, Artist] = {}
    for name, values in placed.items():
        look = {"fill": True, "color": PALE} if name == "test" else line(order.index(name)) | {"linewidth": 1.4}
        entries[name] = axes.stairs(np.histogram(values, edges)[0] / len(values), edges, **look)
    entries["threshold"] = axes.axvline(np.arcsinh((limit - centre) / unit), color="black", linewidth=1)
    ticks = centre + unit * np.sinh(edges[0] + np.ptp(edges) * np.array([0.13, 0.5, 0.87]))
    digits = next((count for count in range(2, 12) if len({f"{tick:.{count}g}" for tick in ticks}) == 3), 12)
    ticks = np.array([float(f"{tick:.{digits}g}") for tick in ticks])
    ticks = ticks[::2] if max(len(f"{tick:.{max(digits, 5)}g}") for tick in ticks) > 6 else ticks
    axes.set_xticks(np.arcsinh((ticks - centre) / unit), [f"{tick:.{max(digits, 5)}g}" for tick in ticks], fontsize=9)
    axes.set_yticks([])
    axes.grid(False)
    return entries


def _roc_curves(record: FinishedRun, scores: Mapping[str, Mapping[str, Values]]) -> Picture:
    figure, plots = facets(list(scores), "test texts rejected (%)", "OOD texts rejected (%)", sharex=True, sharey=True)
    entries: dict[str, Artist] = {}
    for sets, axes in zip(scores.values(), plots, strict=True):
        [chance] = axes.plot([0, 100], [0, 100], color=PALE, linewidth=1)
        for number, name in enumerate(record.ood_sets):
            if name in sets:
                is_ood = np.repeat([False, True], [len(sets["test"]), len(sets[name])])
                false, true, _ = roc_curve(is_ood, np.concatenate([sets["test"], sets[name]]))
                [entries[name]] = axes.plot(*_thinned_percent(false, true), **line(number))
    legend(figure, entries | {"by chance": chance})
    return Picture("roc", "ROC curves", "Every threshold's trade. Nearer the top left is better.", figure)


def _coverage(record: FinishedRun, scores: Mapping[str, Mapping[str, Values]]) -> Picture:
    test, confidence = record.tables["test"], record.scores("confidence")
    right = {name: np.zeros(len(table["text"]), bool) for name, table in record.tables.items()}
    right["test"] = np.array(test["label"]) == np.array(test["prediction"])
    labels = f"{'test and OOD' if record.ood_sets else 'test'} texts accepted (%)", "accuracy on them (%)"
    figure, plots = facets(list(scores), *labels, tall=1.8, sharex=True, sharey=True)

    def curve(sets: Mapping[str, Values]) -> list[Values]:
        shares, accuracies = coverage(np.concatenate([*sets.values()]), np.concatenate([right[name] for name in sets]))
        return _thinned_percent(shares[shares >= 0.05], accuracies[shares >= 0.05])  # Before that, one text sways it.

    for sets, axes in zip(scores.values(), plots, strict=True):
        doubt = {name: -confidence[name] for name in sets}
        [reference] = axes.plot(*curve(doubt), color=GREY, linewidth=1, linestyle=":")
        [own] = axes.plot(*curve(sets), **line(0))
        axes.set_xlim(0, 103)
    legend(figure, {"by this score": own, "by the classifier's confidence": reference})
    texts, note = counted(len(test["text"]), "test text"), "No OOD text was scored, and each would count as wrong."
    if record.ood_sets:
        texts += f" and {counted(sum(len(right[name]) for name in record.ood_sets), 'OOD text')}"
        note = f"An accepted OOD text counts as wrong, which lowers the accuracy. {MIX}"
    caption = f"{texts}, accepted from the most familiar on. A falling line means that rejecting avoids mistakes."
    return Picture("coverage", "Accuracy against coverage", f"{caption} {note}", figure)


def _thinned_percent(x: Values, y: Values) -> list[Values]:
    """Return the curve in percent, with no more points than a small plot can show."""
    kept = np.unique(np.linspace(0, len(x) - 1, _POINTS).round().astype(int))
    return [100 * x[kept], 100 * y[kept]]


_MOST_TEXTS, _FEWEST_TEXTS = 1000, 5  # For t-SNE.
_SOURCES = {"pre": "pre-trained", "ft": "fine-tuned"}
_OOD_MARKERS = ("x", "+", "1", "2", "3", "4", "|", "_")


def tsne_pictures(record: FinishedRun) -> Iterator[Picture]:
    random = np.random.default_rng(0)
    sizes = {name: len(table["text"]) for name, table in record.tables.items()}
    limits = {name: _MOST_TEXTS if name == "test" else max(_MOST_TEXTS // len(record.ood_sets), 1) for name in sizes}
    rows = {name: np.sort(random.permutation(size)[: limits[name]]) for name, size in sizes.items()}
    found = {source: _features(record, source, rows) for source in _SOURCES}
    # Prefer a pooling that is stored for both encoders.
    pooling = max(POOLINGS, key=lambda name: sum(name in each for each in found.values()))
    features = {
        source: each[pooling] for source, each in found.items() if pooling in each and each[pooling].std(0).any()
    }
    if not record.results.get("epoch") and record.results["variant"] != "given" and "pre" in features:
        features.pop("ft", None)  # Nothing was fine-tuned.
    if not features or sum(map(len, rows.values())) < _FEWEST_TEXTS:
        return

    figure = Figure((WIDTH if len(features) > 1 else 6.5, 5.2))
    plots = figure.subplots(1, len(features), squeeze=False).flat
    for axes, (source, values) in zip(plots, features.items(), strict=True):
        points = TSNE(perplexity=min(30, (len(values) - 1) / 3), random_state=0).fit_transform(values)
        ends = np.cumsum([len(each) for each in rows.values()])
        entries = _scatter(axes, record, rows, dict(zip(rows, np.split(points, ends[:-1]), strict=True)))
        detector = f"md_{source}"
        measured = record.ood_sets and detector in record.detectors and pooling == "last_cls"
        digits = decimals(texts_behind(record.results, record.ood_sets))
        figures = f": FAR95 of {detector} {100 * record.mean(detector, 'far95'):.{digits}f}" if measured else ""
        axes.set(title=f"{_SOURCES[source]}{figures}", xticks=[], yticks=[])
        axes.spines[:].set_visible(False)
    labels = dict(zip(entries, legend(figure, entries, markerscale=1.6).get_texts(), strict=True))
    stand_ins = {
        labels[f"test: {name}"]: f"test: class {number}"
        for number, name in enumerate(record.results["classes"])
        if f"test: {name}" in labels
    }
    caption = f"t-SNE of the {pooling} features of {len(rows['test']):,} test texts"
    if record.ood_sets:
        mean = ", averaged over the OOD sets" if len(record.ood_sets) > 1 else ""
        caption += f" and {ends[-1] - ends[0]:,} OOD texts (black). FAR95 is from all texts{mean}"
    yield Picture("tsne", "The features", f"{caption}. Distances between clusters mean little.", figure, stand_ins)


def _features(record: FinishedRun, source: str, rows: Mapping[str, Any]) -> dict[str, Values]:
    """Return the features of the chosen rows of all sets, for each pooling that is stored."""
    found = {}
    stored = record.results.get("features", {})
    for pooling in POOLINGS:
        if all(f"{source}.{pooling}" in stored.get(name, []) for name in rows):
            parts = [read_features(record.run.features(name, f"{source}.{pooling}")) for name in rows]
            taken = [part[kept] for part, kept in zip(parts, rows.values(), strict=True) if part is not None]
            if len(taken) == len(rows):
                found[pooling] = torch.cat(taken).numpy()
    return found


def _scatter(
    axes: Axes, record: FinishedRun, rows: Mapping[str, Any], points: Mapping[str, Values]
) -> dict[str, Artist]:
    classes, labels = record.results["classes"], record.tables["test"].get("label")
    positions = {name: number for number, name in enumerate(classes)}
    numbers = np.array([positions[labels[row]] if labels else 0 for row in rows["test"]])
    # With more classes than styles, the styles repeat: the clusters still show, and the legend stays short.
    styles = len(COLOURS) * 2
    entries: dict[str, Artist] = {}
    x, y = points["test"].T
    for look in np.unique(numbers % styles):
        marker = MARKERS[look % 5]  # The later markers resemble those of OOD texts.
        chosen = numbers % styles == look
        dots = axes.scatter(x[chosen], y[chosen], s=14, color=COLOURS[look % len(COLOURS)], marker=marker, linewidths=0)
        label = f"test, {len(classes)} classes (colours repeat)" if len(classes) > styles else None
        entries.setdefault((label or f"test: {classes[look]}") if labels else "test", dots)
    for number, name in enumerate(record.ood_sets):
        marker = _OOD_MARKERS[number % len(_OOD_MARKERS)]
        entries[f"OOD: {name}"] = axes.scatter(
            points[name][:, 0], points[name][:, 1], s=16, color="black", marker=marker, linewidths=0.6, alpha=0.7
        )
    return entries
