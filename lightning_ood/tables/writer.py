"""What the writers of all formats share."""

import pickle
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from lightning_ood.errors import UserError
from lightning_ood.tables.cells import encodable
from lightning_ood.tables.destination import abandon
from lightning_ood.tables.table import Table

MAX_COLUMNS = 16_384
"""A workbook's limit. Past it, the keys of a JSON file are data, not column names."""


@dataclass(frozen=True)
class OutputLayout:
    """`columns` are the output's names for those of `table`, and `folder` is the place for temporary files."""

    table: Table
    columns: Sequence[str]
    fields: Mapping[str, type]
    folder: Path | None


class Writer(ABC):
    def __init__(self, stream: BinaryIO, layout: OutputLayout) -> None:
        self.stream = stream
        self.layout = layout

    @abstractmethod
    def add(self, number: int, values: dict[str, Any]) -> None:
        """Take one row. `number` is its place in the input."""

    def finish(self) -> None:  # noqa: B027
        """Complete the output after the last row."""

    def close(self) -> None:  # noqa: B027
        """Release what is held, whether or not the output was finished."""


class GridWriter(Writer):
    """For formats that name their columns first. Any row may bring a new one, so rows wait on disk until the end."""

    def __init__(self, stream: BinaryIO, layout: OutputLayout) -> None:
        super().__init__(stream, layout)
        self._columns = dict.fromkeys(layout.columns)
        self._waiting = cast(BinaryIO, tempfile.TemporaryFile(dir=layout.folder))  # noqa: SIM115
        self.count = 0

    @abstractmethod
    def cell(self, number: int, column: str, value: Any) -> Any:
        """A value as the format will store it."""

    @abstractmethod
    def write(self, header: list[str], rows: Iterator[list[Any]]) -> None:
        """Write the whole output."""

    @property
    def columns(self) -> list[str]:
        return [*self._columns, *self.layout.fields]

    def add(self, number: int, values: dict[str, Any]) -> None:
        self._columns.update((column, None) for column in values if column not in self.layout.fields)
        if len(self._columns) + len(self.layout.fields) > MAX_COLUMNS:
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
        place = self.layout.table.source if number is None else self.layout.table.where(number)
        return UserError(f"{place}: {cause}. Write another format, such as .jsonl, with --output.")
