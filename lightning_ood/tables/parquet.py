"""Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.tables.table import ReadOptions, Records, Table


def read(path: Path, options: ReadOptions) -> Table:
    import pyarrow.parquet as pq

    def records() -> Records:
        # Without a buffer size, pyarrow loads a whole row group, which may be the whole file.
        with _readable(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=256, use_threads=False)
            yield from enumerate((values for batch in batches for values in batch.to_pylist()), 1)

    with _readable(path):
        columns = pq.read_schema(path).names
    return Table(str(path), "row", columns, records(), options.text_column)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is damaged or is not Parquet ({error}). Export or download it again.") from None
