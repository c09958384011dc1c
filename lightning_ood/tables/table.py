"""What every format is read into: named columns and a stream of numbered rows."""

import datetime
import math
import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_ood.errors import UserError, unknown
from lightning_ood.progress import progress
from lightning_ood.tables.apostrophes import as_typed
from lightning_ood.tables.faults import RowError, RowFaults


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. A format ignores the options that it has no use for, so one set serves many files.

    Attributes:
        pairs: The file holds sentence pairs, so it needs a header, and `text_column` holds the first sentences.
        lenient: A faulty row is yielded with its `fault` instead of raising, if the later rows can still be found.
    """

    text_column: str = "text"
    sheet: str | None = None
    encoding: str | None = None
    format: str | None = None
    pairs: bool = False
    lenient: bool = False

    @property
    def text_flag(self) -> str:
        """The command-line option that sets `text_column`, for messages."""
        return "--text1_column" if self.pairs else "--text_column"


class Row(NamedTuple):
    """One row of a table. `number` is the line on which it starts in a text file, and otherwise its position from 1.

    A row with a `fault`, which only lenient reading yields, has no text. Its `values` are all that could be read.
    """

    number: int
    text: str | None
    values: dict[str, Any]
    fault: str | None = None


Record = tuple[int, dict[str, Any] | str, str | None]
"""What a format parses for each row: its number, its cells by column (or its raw line), and its fault if it has one."""
Records = Generator[Record, None, None]


@dataclass
class Table:
    """The rows of one file, to be iterated once. Each row's `values` has every name in `columns`.

    Attributes:
        source: What messages call the file.
        unit: What the rows' numbers count: `line` or `row`.
        schema: The column types of a Parquet file.
        typed: False if the format stores every cell as a string.
        spreadsheet: Whether an apostrophe before a formula only protects it, and is no part of a text or a label.
        stat: Identifies the file, so that it is not overwritten with the output.
        places: For a table of several files, the place of each row.
    """

    source: str
    unit: str
    columns: Sequence[str]
    records: Records
    options: ReadOptions
    schema: Any = None
    typed: bool = True
    spreadsheet: bool = False
    stat: os.stat_result | None = None
    places: Sequence[str] = ()

    def __post_init__(self) -> None:
        if repeated := repeats(self.columns):
            raise UserError(f"{self.source}: more than one column is named {repeated[0]!r}. Give each its own name.")
        if not self.has_column(self.options.text_column):
            raise no_text_column(self.source, self.options, self.columns)
        self.text_column = self.column(self.options.text_column)

    def has_column(self, name: str) -> bool:
        return any(same_name(column, name) for column in self.columns)

    def column(self, name: str, remedy: str = "") -> str:
        """Return the file's own spelling of a column, ignoring letter case and spaces. `remedy` ends the error."""
        found = [column for column in self.columns if same_name(column, name)]
        if not found:
            raise UserError(f"{self.source}: {unknown('column', name, self.columns)} {remedy}".rstrip())
        if len(found) > 1:
            raise UserError(
                f"{self.source}: {name!r} could mean the column {' or '.join(map(repr, found))}. Rename one of them. "
                f"The columns are: {', '.join(self.columns)}."
            )
        return found[0]

    def where(self, number: int) -> str:
        """Return a row's place for the start of a message, such as `tickets.csv, line 7`."""
        return self.places[number - 1] if self.places else f"{self.source}, {self.unit} {number}"

    def __iter__(self) -> Iterator[Row]:
        for row in self._rows():
            if row.fault and not self.options.lenient:
                raise RowError(self.where(row.number), row.fault)
            yield row._replace(fault=f"{self.where(row.number)}: {row.fault}") if row.fault else row

    def _rows(self) -> Iterator[Row]:
        """Yield every row. A fault does not yet start with the row's place."""
        absent = dict.fromkeys(self.columns)
        for number, cells, fault in self.records:
            values = absent | (cells if isinstance(cells, dict) else {self.text_column: cells})
            text, fault = (None, fault) if fault else self._cell_text(values[self.text_column], self.text_column)
            yield Row(number, text, values, fault)

    def filled_rows(self, faults: RowFaults | None = None) -> Iterator[Row]:
        """Yield the rows that are not blank, with a progress bar. A table that has none is refused.

        Rows that cannot be read are added to `faults`. Without that, they are reported together at the end.
        """
        empty, found = True, faults or RowFaults()
        with progress(f"Reading {self.source}", "rows") as bar:
            for row in self._rows():
                bar.update()
                if row.fault:
                    empty = False
                    found.add(self.where(row.number), row.fault)
                elif not all(map(is_blank, row.values.values())):
                    empty = False
                    yield row
        if empty:
            raise no_texts(self.source)
        if not faults:
            found.report()

    def meant(self, cell: Any) -> Any:
        """Return a cell without its protective apostrophe. A row's `values` keep it, to be written as they came."""
        return as_typed(cell) if self.spreadsheet and isinstance(cell, str) else cell

    def text_in(self, row: Row, column: str) -> tuple[str | None, str | None]:
        """Return (text, None) for a row's cell in any column, or (None, fault) if the cell is faulty."""
        text, fault = self._cell_text(row.values[column], column)
        return text, fault and f"{self.where(row.number)}: {fault}"

    def _cell_text(self, cell: Any, column: str) -> tuple[str | None, str | None]:
        if _is_null(cell):
            return None, None
        if isinstance(cell, list | dict):
            other = f", or name another column with {self.options.text_flag}" if column == self.text_column else ""
            return None, f"{column!r} holds a list or an object, not a text. Put one text there{other}."
        if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
            cell = cell.date()  # Workbooks store a date as its midnight.
        try:
            # JSON can escape half of a surrogate pair, which no tokenizer takes.
            return (cell if isinstance(cell, bytes) else str(self.meant(cell)).encode()).decode(), None
        except UnicodeError:
            return None, "the text is not valid Unicode. Correct or delete it."


def same_name(cell: object, name: object) -> bool:
    return cell is not None and folded(cell) == folded(name)


def folded(name: object) -> str:
    return str(name).strip().casefold()


def is_blank(cell: object) -> bool:
    return _is_null(cell) or (isinstance(cell, str) and not cell.strip())


def _is_null(cell: object) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def repeats(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def no_text_column(source: str, options: ReadOptions, columns: Sequence[str]) -> UserError:
    if not columns:
        return no_texts(source)
    name = options.text_column
    return UserError(
        f"{source}: {unknown('column', name, (column[:60] for column in columns))} "
        f"Name the one that holds the texts with {options.text_flag}, or put a header with {name!r} in the first row."
    )


def no_texts(source: str) -> UserError:
    return UserError(f"{source} has no texts: it is empty. Add one text per row, or name another file.")
