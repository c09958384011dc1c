"""The base classes of all formats' writers, and conversions of values to the forms that files can hold."""

import base64
import datetime
import json
import math
import pickle
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from lightning_ood.errors import UserError
from lightning_ood.tables.table import Table

MAX_COLUMNS = 16_384  # A workbook's limit. Past it, the keys of a JSON file are data, not column names.
CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")  # XML, and so a workbook, cannot hold these.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


@dataclass
class Writer(ABC):
    """Writes each row of `table` to `stream`: its own columns, then the added `fields`, which maps names to types.

    `input_columns` are the output's names for the table's columns, and `folder` is the place for temporary files.
    """

    stream: BinaryIO
    table: Table
    input_columns: Sequence[str]
    fields: Mapping[str, type]
    folder: Path | None

    @abstractmethod
    def add(self, number: int, values: dict[str, Any]) -> None:
        """Take one row. `number` is its place in the input."""

    def finish(self) -> None:  # noqa: B027
        """Complete the output after the last row."""

    def close(self) -> None:  # noqa: B027
        """Release what is held, whether or not the output was finished."""


@dataclass
class GridWriter(Writer):
    """The base of formats with a header. Any row may bring a new column, so the rows wait on disk until the end."""

    def __post_init__(self) -> None:
        self._columns = dict.fromkeys(self.input_columns)
        self._waiting = cast(BinaryIO, tempfile.TemporaryFile(dir=self.folder))  # noqa: SIM115
        self.count = 0

    @abstractmethod
    def cell(self, number: int, column: str, value: Any) -> Any:
        """Convert a value to what the format will store."""

    @abstractmethod
    def write(self, header: list[str], rows: Iterator[list[Any]]) -> None:
        """Write the whole output."""

    @property
    def columns(self) -> list[str]:
        return [*self._columns, *self.fields]

    def add(self, number: int, values: dict[str, Any]) -> None:
        self._columns.update((column, None) for column in values if column not in self.fields)
        if len(self._columns) + len(self.fields) > MAX_COLUMNS:
            raise self.refusal(number, f"the output would have over {MAX_COLUMNS:,} columns")
        cells = {column: self.cell(number, column, value) for column, value in values.items() if value is not None}
        pickle.dump(cells, self._waiting)
        self.count += 1

    def finish(self) -> None:
        columns = self.columns
        self._waiting.seek(0)
        rows = (pickle.load(self._waiting) for _ in range(self.count))
        self.write(list(map(encodable, columns)), ([row.get(column) for column in columns] for row in rows))

    def close(self) -> None:
        abandon(self._waiting)

    def refusal(self, number: int | None, cause: str) -> UserError:
        place = self.table.source if number is None else self.table.where(number)
        return UserError(f"{place}: {cause}. Write another format, such as .jsonl, with --output.")


def abandon(stream: BinaryIO) -> None:
    """Close a stream whose content no longer matters. On a full disk, an error here would hide the first one."""
    with suppress(OSError):
        stream.close()


def json_text(value: Any) -> str:
    """Return `value` as strict JSON on one line.

    >>> json_text({"où": [float("nan"), datetime.date(2024, 3, 1)]})
    '{"où": [null, "2024-03-01"]}'
    """
    try:
        text = _STRICT.encode(value)
    except ValueError:
        text = _STRICT.encode(json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None))
    # JSON allows these unescaped, but many programs split lines at them.
    return encodable(_LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def scalar(value: Any) -> str | int | float | bool | None:
    """Convert a value to a string, number, boolean or None. Lists and objects become JSON."""
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, list | tuple | dict):
        return json_text(value)
    return value if value is None or isinstance(value, int) else scalar(_plain(value))


def cell_string(value: Any) -> str | None:
    cell = scalar(value)
    if cell is None:
        return None
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def encodable(text: str) -> str:
    """Replace half of a surrogate pair, which JSON input can hold and UTF-8 cannot, by its JSON escape."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        with suppress(UnicodeError):
            if not CONTROL.search(decoded := value.decode()):
                return decoded
        return "base64:" + base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


_STRICT = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain)
