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


class RawRow(NamedTuple):
    """A row as a format finds it. `values` is the raw line if it has no cells, and `fault` a cause and its remedy."""

    number: int
    values: dict[str, Any] | str
    fault: str | None = None


RawRows = Generator[RawRow, None, None]


@dataclass(frozen=True)
class Contents:
    """What a format makes of a file. `schema` is Parquet's, and `typed` is false if every cell is a string."""

    source: str
    unit: str
    columns: Sequence[str]
    records: RawRows
    schema: Any = None
    typed: bool = True


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. A format ignores the options that it has no use for, so one set serves many files.

    Without `bare_texts`, a file that has no header is never taken for one text a line.
    """

    text_column: str = "text"
    sheet: str | None = None
    encoding: str | None = None
    format: str | None = None
    bare_texts: bool = True


class Row(NamedTuple):
    """`number` is the line on which the row starts in a text file, and otherwise the row, counted from 1.

    A row with a `fault`, which only lenient reading yields, has no text. Its `values` are all that could be read.
    """

    number: int
    text: str | None
    values: dict[str, Any]
    fault: str | None = None


class Table:
    """The rows of one file, to be iterated once. Each row's `values` has every name in `columns`."""

    def __init__(
        self, contents: Contents, text_column: str, lenient: bool = False, stat: os.stat_result | None = None
    ) -> None:
        self.source = source = contents.source
        self.columns = columns = tuple(contents.columns)
        self.schema = contents.schema
        self.typed = contents.typed
        self.stat = stat
        self._unit = contents.unit
        self._records = contents.records
        self._lenient = lenient
        if repeated := repeats(columns):
            raise UserError(f"{source}: more than one column is named {repeated[0]!r}. Give each its own name.")
        if not any(same_name(column, text_column) for column in columns):
            raise no_text_column(source, text_column, columns)
        self.text_column = self.column(text_column)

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
        """A row's place for the start of a message, such as `tickets.csv, line 7`."""
        return f"{self.source}, {self._unit} {number}"

    def __iter__(self) -> Iterator[Row]:
        absent = dict.fromkeys(self.columns)
        for number, cells, fault in self._records:
            values = absent | (cells if isinstance(cells, dict) else {self.text_column: cells})
            text, fault = (None, fault) if fault else self._text(values, self.text_column)
            if fault:
                fault = f"{self.where(number)}: {fault}"
                if not self._lenient:
                    raise UserError(fault)
            yield Row(number, text, values, fault)

    def filled_rows(self) -> Iterator[Row]:
        """Yield the rows that are not blank, with a progress bar. A table that has none is refused."""
        empty = True
        with progress(f"Reading {self.source}", "rows") as bar:
            for row in self:
                bar.update()
                if not all(map(is_blank, row.values.values())):
                    empty = False
                    yield row
        if empty:
            raise no_texts(self.source)

    def close(self) -> None:
        self._records.close()

    def text_in(self, row: Row, column: str) -> tuple[str | None, str | None]:
        """The text in a further column, or else its fault."""
        text, fault = self._text(row.values, column)
        return text, fault and f"{self.where(row.number)}: {fault}"

    def _text(self, values: dict[str, Any], column: str) -> tuple[str | None, str | None]:
        """The text in a cell, or else what is wrong with it."""
        cell = values[column]
        if _is_null(cell):
            return None, None
        if isinstance(cell, list | dict):
            other = ", or name another column with --text_column" * (column == self.text_column)
            return None, f"{column!r} holds a list or an object, not a text. Put one text there{other}."
        if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
            cell = cell.date()  # Workbooks store a date as its midnight.
        try:
            # JSON can escape half of a surrogate pair, which no tokenizer takes.
            return (cell if isinstance(cell, bytes) else str(cell).encode()).decode(), None
        except UnicodeError:
            return None, "the text is not valid Unicode. Mend or delete it."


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


def no_text_column(source: str, name: str, columns: Sequence[str]) -> UserError:
    if not columns:
        return no_texts(source)
    return UserError(
        f"{source}: {unknown('column', name, (column[:60] for column in columns))} "
        f"Name the one that holds the texts with --text_column, or put a header with {name!r} in the first row."
    )


def no_texts(source: str) -> UserError:
    return UserError(f"{source} has no texts: it is empty. Add a text a row, or name another file.")
