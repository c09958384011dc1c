"""Writing Parquet files."""

import datetime
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

from lightning_ood.chunks import characters
from lightning_ood.tables import cells
from lightning_ood.tables.writer import GridWriter, OutputLayout

GROUP_ROWS = 1 << 15
GROUP_CHARACTERS = 1 << 22
_TYPES: dict[type, str] = {
    bool: "bool",
    int: "int64",
    float: "double",
    datetime.datetime: "timestamp[us]",
    datetime.date: "date32",
    datetime.time: "time64[us]",
}
_LONG = "long"
"""The kind of an integer that fits 64 bits, but that a float would round."""


class ParquetWriter(GridWriter):
    """A column keeps its Parquet type, or else gets the type that all its values share, or else holds strings."""

    def __init__(self, stream: BinaryIO, layout: OutputLayout) -> None:
        super().__init__(stream, layout)
        self._kept = dict(zip(layout.columns, layout.table.schema, strict=True)) if layout.table.schema else {}
        self._kinds: defaultdict[str, set[str]] = defaultdict(set)

    def cell(self, number: int, column: str, value: Any) -> Any:
        if column in self._kept:
            return value
        if type(value) not in _TYPES or getattr(value, "tzinfo", None):
            value = cells.scalar(value)
        if value is not None:
            self._kinds[column].add(_kind(value))
        return value

    def write(self, header: list[str], rows: Iterator[list[Any]]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = pa.schema(
            self._kept[column].with_name(name) if column in self._kept else pa.field(name, self._type(column))
            for column, name in zip(self.columns, header, strict=True)
        )
        with pq.ParquetWriter(self.stream, schema) as writer:
            for group in _groups(rows):
                arrays = [
                    pa.array(list(map(cells.text, values)) if kind == pa.string() else values, kind)
                    for values, kind in zip(zip(*group, strict=True), schema.types, strict=True)
                ]
                writer.write_batch(pa.record_batch(arrays, schema=schema))

    def _type(self, column: str) -> str:
        if column in self.layout.fields:
            return _TYPES.get(self.layout.fields[column], "string")
        kinds = self._kinds[column]
        if kinds and kinds <= {"int64", _LONG}:
            return "int64"
        if kinds == {"int64", "double"}:
            return "double"
        return next(iter(kinds)) if len(kinds) == 1 else "string"


def _kind(value: Any) -> str:
    if type(value) is int and abs(value) > 2**53:
        return _LONG if -(2**63) <= value < 2**63 else "string"
    return _TYPES.get(type(value), "string")


def _groups(rows: Iterator[list[Any]]) -> Iterator[list[list[Any]]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += characters(row)
        if len(group) == GROUP_ROWS or size >= GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group
