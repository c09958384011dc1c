"""Reads and writes Parquet files."""

import datetime
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_ood.chunks import characters
from lightning_ood.errors import UserError
from lightning_ood.tables.inputs import Input
from lightning_ood.tables.table import ReadOptions, Records, Table
from lightning_ood.tables.writer import GridWriter, cell_string, scalar

BATCH_ROWS = 256
BATCH_BYTES = 1 << 22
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
_LONG = "long"  # The kind of an integer that fits 64 bits, but that a float would round.


def read(source: Input, options: ReadOptions) -> Table:
    import pyarrow.parquet as pq

    path = source.require_file("Parquet")

    def records() -> Records:
        # Without a buffer size, pyarrow loads a whole row group, which may be the whole file.
        with _readable(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            batches = file.iter_batches(min(BATCH_BYTES // (row_bytes + 1) + 1, BATCH_ROWS), use_threads=False)
            for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
                yield number, values, None

    with _readable(path):
        schema = pq.read_schema(path)
    return Table(source.name, "row", schema.names, records(), options, schema)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is damaged or is not Parquet ({error}). Export or download it again.") from None


class ParquetWriter(GridWriter):
    """A column keeps its Parquet type, or else gets the type that all its values share, or else holds strings."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._kept = dict(zip(self.input_columns, self.table.schema, strict=True)) if self.table.schema else {}
        self._kinds: defaultdict[str, set[str]] = defaultdict(set)

    def cell(self, number: int, column: str, value: Any) -> Any:
        if column in self._kept:
            return value
        if type(value) not in _TYPES or getattr(value, "tzinfo", None):
            value = scalar(value)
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
                arrays = list(map(_array, zip(*group, strict=True), schema.types))
                writer.write_batch(pa.record_batch(arrays, schema=schema))

    def _type(self, column: str) -> str:
        if column in self.fields:
            return _TYPES.get(self.fields[column], "string")
        kinds = self._kinds[column]
        if kinds and kinds <= {"int64", _LONG}:
            return "int64"
        if kinds == {"int64", "double"}:
            return "double"
        return next(iter(kinds)) if len(kinds) == 1 else "string"


def _array(values: tuple[Any, ...], kind: Any) -> Any:
    import pyarrow as pa

    if kind == pa.uuid():  # pyarrow 18 reads these as UUID objects, but takes only their bytes.
        return pa.array([value and value.bytes for value in values], kind)
    return pa.array(list(map(cell_string, values)) if kind == pa.string() else values, kind)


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
