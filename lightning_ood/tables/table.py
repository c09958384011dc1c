"""What every format is read into: named columns and a stream of numbered rows."""

import datetime
import math
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_ood.errors import UserError, unknown

Records = Generator[tuple[int, dict[str, Any]], None, None]


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. A format ignores the options that it has no use for, so one set serves many files."""

    text_column: str = "text"
    sheet: str | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class Row:
    """`number` is the line on which the row starts in a text file, and otherwise the row, counted from 1."""

    number: int
    text: str | None
    values: dict[str, Any]


class Table:
    """The rows of one file, to be iterated once. Each row's `values` has every name in `columns`."""

    def __init__(self, source: str, unit: str, columns: Sequence[str], records: Records, text_column: str) -> None:
        self.source = source
        self.columns = tuple(columns)
        self._unit = unit
        self._records = records
        if repeated := repeats(columns):
            raise UserError(f"{source}: more than one column is named {repeated[0]!r}. Give each its own name.")
        if not any(same_name(column, text_column) for column in columns):
            raise no_text_column(source, text_column, columns)
        self.text_column = self.column(text_column)

    def column(self, name: str) -> str:
        """The file's own spelling of a column, matched in any letter case and ignoring surrounding spaces."""
        found = [column for column in self.columns if same_name(column, name)]
        if not found:
            raise UserError(f"{self.source}: {unknown('column', name, self.columns)}")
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
        for number, values in self._records:
            yield Row(number, self._text(number, values.get(self.text_column)), absent | values)

    def close(self) -> None:
        self._records.close()

    def _text(self, number: int, cell: object) -> str | None:
        if _is_null(cell):
            return None
        if isinstance(cell, list | dict):
            raise UserError(
                f"{self.where(number)}: {self.text_column!r} holds a list or an object, not a text. "
                "Put one text there, or name another column with --text_column."
            )
        if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
            cell = cell.date()  # Workbooks store a date as its midnight.
        try:
            # JSON can escape half of a surrogate pair, which no tokenizer takes.
            return (cell if isinstance(cell, bytes) else str(cell).encode()).decode()
        except UnicodeError:
            raise UserError(f"{self.where(number)}: the text is not valid Unicode. Mend or delete it.") from None


def same_name(cell: object, name: object) -> bool:
    return cell is not None and str(cell).strip().casefold() == str(name).strip().casefold()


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
