"""Figure 2: t-SNE of the test and OOD texts, before and after fine-tuning."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from lightning_ood.encoders.cache import read_features
from lightning_ood.encoders.pooling import POOLINGS
from lightning_ood.report.document import Picture
from lightning_ood.report.drawing import COLOURS, MARKERS, WIDTH, legend
from lightning_ood.report.record import FinishedRun, Values

_MOST, _FEWEST = 1000, 5
_SOURCES = {"pre": "pre-trained", "ft": "fine-tuned"}
_OOD_MARKERS = ("x", "+", "1", "2", "3", "4", "|", "_")


def pictures(record: FinishedRun) -> Iterator[Picture]:
    random = np.random.default_rng(0)
    sizes = {name: len(table["text"]) for name, table in record.tables.items()}
    limits = {name: _MOST if name == "test" else max(_MOST // len(record.ood_sets), 1) for name in sizes}
    rows = {name: np.sort(random.permutation(size)[: limits[name]]) for name, size in sizes.items()}
    found = {source: _features(record, source, rows) for source in _SOURCES}
    # The first pooling that the run has of the most sources.
    pooling = max(POOLINGS, key=lambda name: sum(name in each for each in found.values()))
    features = {
        source: each[pooling] for source, each in found.items() if pooling in each and each[pooling].std(0).any()
    }
    if not record.results.get("epoch") and record.results["variant"] != "given" and "pre" in features:
        features.pop("ft", None)  # Nothing was fine-tuned.
    if not features or sum(map(len, rows.values())) < _FEWEST:
        return

    figure = Figure((WIDTH if len(features) > 1 else 6.5, 5.2))
    for axes, (source, values) in zip(
        figure.subplots(1, len(features), squeeze=False).flat, features.items(), strict=True
    ):
        points = TSNE(perplexity=min(30, (len(values) - 1) / 3), random_state=0).fit_transform(values)
        ends = np.cumsum([len(each) for each in rows.values()])
        entries = _scatter(axes, record, rows, dict(zip(rows, np.split(points, ends[:-1]), strict=True)))
        detector = f"md_{source}"
        measured = record.ood_sets and detector in record.detectors and pooling == "last_cls"
        figures = f": FAR95 of {detector} {100 * record.mean(detector, 'far95'):.2f}" if measured else ""
        axes.set(title=f"{_SOURCES[source]}{figures}", xticks=[], yticks=[])
        axes.spines[:].set_visible(False)
    legend(figure, entries, markerscale=1.6)
    caption = f"t-SNE of the {pooling} features of {len(rows['test']):,} test texts"
    if record.ood_sets:
        mean = ", averaged over the OOD sets" * (len(record.ood_sets) > 1)
        caption += f" and {ends[-1] - ends[0]:,} OOD texts (black). FAR95 is from all texts{mean}"
    yield Picture("tsne", "The features", f"{caption}. Distances between clusters mean little.", figure)


def _features(record: FinishedRun, source: str, rows: Mapping[str, Any]) -> dict[str, Values]:
    """Those rows of all sets, for each pooling that is stored."""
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
    # With more classes than looks, the looks repeat: the clusters still show, and the legend stays short.
    looks = len(COLOURS) * 2
    entries: dict[str, Artist] = {}
    x, y = points["test"].T
    for look in np.unique(numbers % looks):
        marker = MARKERS[look % 5]  # The later ones look like those of OOD texts.
        dots = axes.scatter(
            x[numbers % looks == look],
            y[numbers % looks == look],
            s=14,
            color=COLOURS[look % len(COLOURS)],
            marker=marker,
            linewidths=0,
        )
        crowded = f"test, {len(classes)} classes (colours repeat)"
        entries.setdefault(
            "test" if not labels else crowded if len(classes) > looks else f"test: {classes[look]}", dots
        )
    for number, name in enumerate(record.ood_sets):
        marker = _OOD_MARKERS[number % len(_OOD_MARKERS)]
        entries[f"OOD: {name}"] = axes.scatter(
            points[name][:, 0], points[name][:, 1], s=16, color="black", marker=marker, linewidths=0.6, alpha=0.7
        )
    return entries
