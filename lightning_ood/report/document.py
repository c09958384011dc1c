"""The parts of a report, independent of the format that it is written in."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.text import Text

from lightning_ood.report.text import decimals, shown

EXPERIMENT = "Experiment"


class Share(NamedTuple):
    """A fraction, with an interval or a standard deviation. The number of `texts` behind it limits its decimals."""

    value: float
    interval: tuple[float, float] | None = None
    deviation: float | None = None
    texts: int | None = None

    @property
    def percent(self) -> str:
        return f"{100 * self.value:.{decimals(self.texts)}f}"

    @property
    def spread(self) -> str:
        digits = decimals(self.texts)
        if self.interval:
            return "[{}, {}]".format(*(f"{100 * bound:.{min(digits, 1)}f}" for bound in self.interval))
        return "" if self.deviation is None else f"± {100 * self.deviation:.{digits}f}"


Cell = Share | str | int | None


class FromData(str):
    """A cell that quotes the user's data. By default, wandb gets its `stand_in` instead."""

    stand_in: str | None


def from_data(text: str, stand_in: str | None = None) -> FromData:
    cell = FromData(text)
    cell.stand_in = stand_in
    return cell


def share(value: float | None) -> Share | None:
    return None if value is None else Share(value)


def cell_text(cell: Cell) -> str:
    if isinstance(cell, Share):
        return f"{cell.percent} {cell.spread}".strip()
    return "" if cell is None else shown(str(cell), 300)


@dataclass
class Table:
    """A table whose `name` is safe as a file name. A column that is empty in every row is left out.

    Attributes:
        notes: What a reader needs beside the figures.
        departures: By the experiment's number in the column `EXPERIMENT`. Those under None apply to all rows.
        best_by: The column whose highest figure makes a row the best of its block. The page prints that row in bold.
        terms: Names in the table with their meanings, which the page lists below it.
    """

    name: str
    title: str
    rows: list[dict[str, Cell]]
    notes: list[str] = field(default_factory=list)
    departures: Mapping[Any, Sequence[str]] = field(default_factory=dict)
    best_by: str | None = None
    terms: Mapping[str, str] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        keys = dict.fromkeys(key for row in self.rows for key in row)
        return [key for key in keys if any(row.get(key) not in (None, "") for row in self.rows)]

    @property
    def numeric(self) -> set[str]:
        return {key for key in self.columns if not any(isinstance(row.get(key), str) for row in self.rows)}

    @property
    def best_rows(self) -> set[int]:
        """The positions of the best rows. A block in which all rows are level has none."""
        blocks: dict[tuple[Cell, ...], dict[int, float]] = {}
        for position, row in enumerate(self.rows):
            if self.best_by and isinstance(cell := row.get(self.best_by), Share):
                blocks.setdefault(tuple(self.block_of(row)), {})[position] = cell.value
        best = set()
        for block in blocks.values():
            low, high = min(block.values()), max(block.values())
            best |= {position for position, value in block.items() if low < value == high}
        return best

    @property
    def all_notes(self) -> list[str]:
        """The notes, and then the departures. Those that all experiments share are listed once."""
        groups = {f" of experiment {number}": own for number, own in sorted(self.departures.items()) if number}
        shared = [note for note in next(iter(groups.values()), ()) if all(note in own for own in groups.values())]
        shared = shared if len(groups) > 1 else []
        groups = {"": self.departures.get(None, ()), " of all experiments": shared} | {
            title: [note for note in own if note not in shared] for title, own in groups.items()
        }
        return self.notes + [f"Departures{title}: {'; '.join(own)}." for title, own in groups.items() if own]

    def departures_of(self, row: Mapping[str, Cell]) -> str:
        numbers = [None, *map(int, re.findall(r"\d+", str(row.get(EXPERIMENT, ""))))]
        return "; ".join(dict.fromkeys(note for number in numbers for note in self.departures.get(number, ())))

    def block_of(self, row: Mapping[str, Cell]) -> list[Cell]:
        """Return a key that is equal for neighbouring rows that belong together."""
        keys = [EXPERIMENT, "OOD set", "Metric"] if row.keys() & {"Detector", "Predictor"} else ["Set"]
        keys = ["Suite", "Has"] if "Suite" in row else keys
        return [row.get(key) for key in keys]


@dataclass
class Picture:
    """A figure. `stand_ins` has each label in it that quotes the user's data, with what wandb gets by default."""

    name: str
    title: str
    caption: str
    figure: Figure
    stand_ins: Mapping[Text, str] = field(default_factory=dict)


@dataclass
class Report:
    """What a page shows.

    Attributes:
        omissions: Runs that were named, but are not in it.
        of_runs: Whether `lightning report` can write it. Only then does the page call itself an OOD report in its
            title, and mention `--export` in its footer.
    """

    title: str
    headline: str
    parts: list[Table | Picture]
    remarks: list[str] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)
    of_runs: bool = True
