"""A table's rows, written out with further fields."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import Any

from lightning_ood.chunks import chunks
from lightning_ood.progress import progress
from lightning_ood.tables.destination import Destination
from lightning_ood.tables.parquet_writer import ParquetWriter
from lightning_ood.tables.table import Row, Table, folded
from lightning_ood.tables.text_writers import CsvWriter, JsonLinesWriter, JsonListWriter, TsvWriter
from lightning_ood.tables.workbook_writer import WorkbookWriter
from lightning_ood.tables.writer import OutputLayout, Writer

PREFIX = "input_"
WRITERS: dict[str, type[Writer]] = {
    ".jsonl": JsonLinesWriter,
    ".ndjson": JsonLinesWriter,
    ".json": JsonListWriter,
    ".csv": CsvWriter,
    ".tsv": TsvWriter,
    ".parquet": ParquetWriter,
    ".xlsx": WorkbookWriter,
}
_FAULTS_SHOWN = 10

log = logging.getLogger(__name__)


@contextmanager
def annotating(
    table: Table, output: str | os.PathLike[str] | None, fields: Mapping[str, type]
) -> Iterator[Callable[[Sequence[Row], Sequence[Mapping[str, Any]]], None]]:
    """Yield `write(rows, added)`, which writes each row's own columns and then its values for `fields`.

    `None` and `-` mean JSON Lines on standard output. A file appears only if the block succeeds.
    """
    destination = Destination(output, table, WRITERS)
    rename = _Renamer(table.columns, fields)
    layout = OutputLayout(table, [rename(column) for column in table.columns], fields, destination.folder)
    with destination.open() as stream:
        with destination.writing():
            writer = WRITERS.get(destination.suffix, JsonLinesWriter)(stream, layout)

        def write(rows: Sequence[Row], added: Sequence[Mapping[str, Any]]) -> None:
            with destination.writing():
                for row, more in zip(rows, added, strict=True):
                    values = {rename(column): cell for column, cell in row.values.items()}
                    writer.add(row.number, values | {name: more.get(name) for name in fields})
                stream.flush()

        with closing(writer):
            yield write
            with destination.writing():
                writer.finish()


def annotate(
    table: Table,
    rows: Iterable[Row],
    output: str | None,
    fields: Mapping[str, type],
    answer: Callable[[list[Row]], Sequence[Any]],
) -> Iterator[Any]:
    """Write each of a table's `rows` with the `fields` of its answer, a dataclass. Yield the answers as they come."""
    shown = output or not sys.stdout.isatty()  # A bar would break into the printed lines.
    with annotating(table, output, fields) as write, progress("Scoring" if shown else "", "rows") as bar:
        for chunk in chunks(reporting_faults(rows, table.source)):
            answers = answer(chunk)
            write(chunk, list(map(asdict, answers)))
            yield from answers
            bar.update(len(chunk))


def reporting_faults(rows: Iterable[Row], source: str) -> Iterator[Row]:
    """The same rows, with a warning for the first few that have a fault."""
    faults = 0
    for row in rows:
        faults += bool(row.fault)
        if row.fault and faults <= _FAULTS_SHOWN:
            log.warning("Not scored: %s", row.fault)
        yield row
    if faults > _FAULTS_SHOWN:
        log.warning("%d rows of %s could not be read. Only the first %d are named.", faults, source, _FAULTS_SHOWN)


class _Renamer:
    """Gives each input column a name that no field has, the same in every row, even if it first appears late."""

    def __init__(self, columns: Iterable[str], fields: Iterable[str]) -> None:
        self._reserved = set(map(folded, fields))
        self._used = set(map(folded, columns))
        self._renamed: dict[str, str] = {}

    def __call__(self, column: str) -> str:
        key = folded(column)
        if column not in self._renamed and key in self._reserved:
            name = PREFIX + column.strip()
            while folded(name) in self._reserved or folded(name) in self._used:
                name = PREFIX + name
            self._renamed[column] = name
            self._reserved.add(folded(name))
        elif key.startswith(PREFIX):
            self._used.add(key)
        return self._renamed.get(column, column)
