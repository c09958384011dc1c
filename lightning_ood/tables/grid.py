"""Finds the header of a delimited file or a worksheet, and gives the cells below it their column names."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Any

from lightning_ood.tables.table import Records, is_blank, same_name

NumberedCells = tuple[int, Sequence[Any]]
CheckedCells = tuple[int, Sequence[Any], str | None]
"""A row's number, its cells (or its raw line, if it could not be parsed), and its fault if it has one."""

HEADER_ROWS = 30  # How far down a header is looked for.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Header:
    """The row that names the columns. `titles` counts the rows above it that are not blank."""

    number: int
    cells: Sequence[Any]
    titles: int

    @property
    def names(self) -> dict[int, str]:
        """The named columns by position."""
        return {index: str(cell) for index, cell in enumerate(self.cells) if not is_blank(cell)}


def find_header(head: Sequence[NumberedCells], text_column: str) -> Header | None:
    """Return the first row that names the text column, provided that the rows above it look like titles."""
    for position, (number, cells) in enumerate(head):
        if text_index := [index for index, cell in enumerate(cells) if same_name(cell, text_column)]:
            above, below = ([_filled(row) for _, row in rows] for rows in (head[:position], head[position + 1 :]))
            titles = [filled for filled in above if filled]
            # If a row above has as many cells, this is data: "text" is a value, such as a channel or a label.
            wide = any(len(filled) >= max(len(_filled(cells)), 2) for filled in titles)
            # If it has a text, and fills the same cells as a row below, the header was sorted in among the data.
            data = any(len(filled) > 1 and text_index[0] in filled and filled in below for filled in titles)
            return None if (wide or data) and above[-1] else Header(number, cells, len(titles))
    return None


def likely_columns(head: Sequence[NumberedCells]) -> list[str]:
    """Guess the column names for a message when no header is found: the first row of the usual width."""
    rows = [[str(cell) for cell in cells if not is_blank(cell)] for _, cells in head if _filled(cells)]
    return next((row for row in rows if len(row) >= mode(map(len, rows))), [])


def records(source: str, header: Header, rows: Iterable[CheckedCells]) -> Records:
    """Yield the rows below `header` by column name. A cell with no name above it is kept as `column N`."""
    if header.titles:
        log.warning("%s: the header is in row %d; what is above it is skipped as a title.", source, header.number)
    names = header.names
    for number, cells, fault in rows:
        if len(header.cells) == 1:
            skip = all(cell is None for cell in cells)  # In a single column, "" and " " still count as rows.
        else:
            skip = not _filled(cells) or cells == header.cells  # Joining files repeats the header.
        if isinstance(cells, str):
            yield number, cells, fault
        elif number > header.number and (fault or not skip):
            kept = (index for index, cell in enumerate(cells) if index in names or not is_blank(cell))
            yield number, {names.get(index) or _unnamed(index, names): cells[index] for index in kept}, fault


def _unnamed(index: int, names: dict[int, str]) -> str:
    name = f"column {index + 1}"
    while name in names.values():
        name += "_"
    return name


def _filled(cells: Sequence[Any]) -> list[int]:
    """Return the positions of the cells that are not blank."""
    return [index for index, cell in enumerate(cells) if not is_blank(cell)]
