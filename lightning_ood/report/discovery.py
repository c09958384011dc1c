"""The groups that `discover` found, as a printed summary and as a page with a map."""

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from lightning_ood.corpus.sampling import shuffled
from lightning_ood.guard.discovery import DOUBTFUL_CONFIDENCE, DOUBTFUL_P_VALUE, Discovery
from lightning_ood.report.document import Cell, Picture, Report, Table
from lightning_ood.report.drawing import COLOURS, GREY, MARKERS, PALE, style
from lightning_ood.report.text import counted, shown

KNOWN_ON_MAP = 500
_PRINTED, _LISTED, _NUMBERED, _ON_MAP, _FEWEST_ON_MAP = 10, 100, 20, 1500, 10


def _headline(found: Discovery) -> str:
    doubtful = sum(len(each.rows) for each in found.doubtful)
    rejected = sum(len(each.rows) for each in found.doubtful if not each.accepted)
    grouped = sum(group.size for group in found.groups)
    return (
        f"Of {counted(found.rows, 'row')}, the guard rejects {rejected:,} and doubts {doubtful - rejected:,} more. "
        f"{grouped:,} of those form {counted(len(found.groups), 'group')}, and {doubtful - grouped:,} stand alone."
    )


def summary(found: Discovery) -> str:
    lines = [
        f'{number:7}{group.size:7,}  {shown(", ".join(group.keywords[:3]), 32):32}  "{shown(group.examples[0])}"'
        for number, group in enumerate(found.groups[:_PRINTED], 1)
    ]
    header = [f"  Group   Rows  {'Keywords':32}  Example"] if lines else []
    return "\n".join([_headline(found), *header, *lines])


def discovery_report(title: str, found: Discovery, known: Tensor | None, labels: list[str]) -> Report:
    """`known` has the vectors of some training texts, which the map shows in the background."""
    rows: list[dict[str, Cell]] = [
        {
            "Group": number,
            "Rows": group.size,
            "Rejected": group.rejected,
            "Keywords": ", ".join(group.keywords),
            "Nearest class": None if group.nearest_class is None else str(group.nearest_class),
            "Typical texts": " | ".join(shown(text, 95) for text in group.examples),
        }
        for number, group in enumerate(found.groups[:_LISTED], 1)
    ]
    notes = [f"These are the {_LISTED} largest groups. The sheet has all."] if found.groups[_LISTED:] else []
    parts: list[Table | Picture] = [Table("groups", "Groups", rows, notes)] if rows else []
    if len(found.doubtful) >= _FEWEST_ON_MAP:
        with style():
            parts.insert(0, _map(found, known))
    doubt = (
        f"An accepted text is doubted if its p-value is at most {DOUBTFUL_P_VALUE}, or its confidence is under "
        f"{DOUBTFUL_CONFIDENCE}. Texts that the guard was trained on are left out."
    )
    known_labels = [f"The guard's labels so far: {shown(', '.join(labels), 3000)}"] if labels else []
    return Report(title, _headline(found), parts, [doubt, *known_labels], of_runs=False)


def _map(found: Discovery, known: Tensor | None) -> Picture:
    from sklearn.manifold import TSNE

    numbers = np.zeros(len(found.doubtful), int)  # 0 for a text outside the largest groups.
    for number, members in enumerate(found.members[:_NUMBERED], 1):
        numbers[members] = number
    typical = [at for members in found.members[:_NUMBERED] for at in members[:5]]
    sample = list(dict.fromkeys([*typical, *shuffled(range(len(numbers)))]))[:_ON_MAP]
    vectors = torch.cat([found.vectors[sample].float(), *([] if known is None else [known])]).numpy()
    points = TSNE(perplexity=min(30, len(vectors) / 4), random_state=0).fit_transform(vectors)
    own, numbers = points[: len(sample)], numbers[sample]

    figure = Figure((10, 6.5))
    axes = figure.subplots()
    if known is not None:
        axes.plot(*points[len(sample) :].T, "+", color=PALE, label="training texts")
    axes.plot(*own[numbers == 0].T, ".", color=GREY, markersize=3, label="in smaller groups, or alone")
    for number, group in enumerate(found.groups[:_NUMBERED], 1):
        colour, marker = COLOURS[number % len(COLOURS)], MARKERS[number % len(MARKERS)]
        label = f"{number}: {shown(', '.join(group.keywords[:2]) or group.examples[0], 26)}"
        axes.plot(*own[numbers == number].T, marker, color=colour, label=label)
        box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": colour, "alpha": 0.85}
        centre = tuple(own[numbers == number][0])  # Its most typical text.
        axes.annotate(str(number), centre, (6, 6), textcoords="offset points", weight="bold", bbox=box)
    axes.set_axis_off()
    figure.legend(loc="outside right upper")
    caption = (
        "Similar texts lie close together (t-SNE), and long distances mean little. A group among the training texts is "
        "probably a known class in other words. One that lies apart is a new class, or out of scope."
    )
    return Picture("map", "Map", caption, figure)
