"""Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.tables.sources import ByteSource, seekable
from lightning_ood.tables.table import Contents, RawRow, RawRows, ReadOptions

BATCH_ROWS = 256
BATCH_BYTES = 1 << 22


def read(source: ByteSource, options: ReadOptions) -> Contents:
    import pyarrow.parquet as pq

    path = seekable(source, "Parquet")

    def records() -> RawRows:
        # Without a buffer size, pyarrow loads a whole row group, which may be the whole file.
        with _readable(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            batches = file.iter_batches(min(BATCH_BYTES // (row_bytes + 1) + 1, BATCH_ROWS), use_threads=False)
            for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
                yield RawRow(number, values)

    with _readable(path):
        schema = pq.read_schema(path)
    return Contents(source.name, "row", schema.names, records(), schema)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is damaged or is not Parquet ({error}). Export or download it again.") from None
