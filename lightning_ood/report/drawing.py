"""The style that all pictures share."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from lightning_ood.report.text import shown

# Okabe and Ito's colours, which colour-blind readers can tell apart, without the yellow, which is too pale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GREY, PALE = "#555555", "#C8C8C8"
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
_DASHES = ("-", (0, (5, 1.5)), (0, (5, 1, 1, 1)), (0, (2.5, 1)), (0, (9, 2)))
WIDTH = 10.0  # inches

_STYLE: Any = {
    "text.parse_math": False,  # Users' `$x$` stays text.
    "svg.fonttype": "none",  # The browser then finds a font for any script.
    "svg.hashsalt": "lightning_ood",
    "pdf.fonttype": 42,
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#EBEBEB",
    "legend.frameon": False,
    "lines.markersize": 4,
    "figure.labelsize": 10,
    "figure.constrained_layout.use": True,
}


@contextmanager
def style() -> Iterator[None]:
    """Apply our style, whatever the user's matplotlibrc says. Both drawing and saving need it."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from|Matplotlib currently does not support")
        yield


def line(number: int) -> dict[str, Any]:
    """Return the style of the series with this number. Series never differ in colour alone."""
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": _DASHES[number % len(_DASHES)]}


def dotted_line(number: int, points: int) -> dict[str, Any]:
    return line(number) | {"marker": MARKERS[number % len(MARKERS)], "markevery": max(1, points // 12)}


def facets(titles: Sequence[str], x: str, y: str, tall: float = 2.0, **sharing: Any) -> tuple[Figure, list[Axes]]:
    """Return a figure with a small plot for each title, which stays readable with any number of detectors."""
    columns = len(titles) if len(titles) <= 5 else 3 if len(titles) in (6, 9) else 4 if len(titles) < 9 else 5
    rows = -(-len(titles) // columns)
    figure = Figure((min(WIDTH, 2 + 3.2 * columns), 0.8 + (tall if columns > 2 else 2.8) * rows))
    grid = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(shown(title, 120 // columns))
    for axes in grid[len(titles) :]:
        axes.remove()
    for axes in grid[max(len(titles) - columns, 0) : len(titles)]:
        axes.tick_params(labelbottom=True)
    figure.supxlabel(x)
    figure.supylabel(y)
    return figure, grid[: len(titles)]


def legend(figure: Figure, entries: Mapping[str, Artist], **options: Any) -> Legend:
    """Put a legend above the plots. Labels are passed explicitly, since matplotlib skips any that starts with `_`."""
    labels = [shown(label, 48) for label in entries]
    columns = max(1, int(figure.get_figwidth() * 12 / (max(map(len, labels)) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.22 * (len(labels) // columns))
    handles = list(entries.values())
    return figure.legend(handles, labels, loc="outside upper center", ncols=columns, handlelength=3, **options)


def rendered(figure: Figure, form: str) -> bytes:
    """Render the figure as `svg`, `pdf` or `png`, without a date, so that the same run gives the same file."""
    buffer = io.BytesIO()
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    with style():
        figure.savefig(buffer, format=form, dpi=150, metadata=undated.get(form))
    return buffer.getvalue()
