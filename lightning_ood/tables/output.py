"""Writes a table's rows with added fields, to a file or to standard output."""

import logging
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from typing import Any, BinaryIO

from lightning_ood.chunks import chunks
from lightning_ood.errors import UserError
from lightning_ood.files import replacing_output
from lightning_ood.outputs import STANDARD_OUTPUT
from lightning_ood.progress import progress
from lightning_ood.tables.formats import FORMATS, SUFFIXES
from lightning_ood.tables.inputs import expanded
from lightning_ood.tables.json_files import JsonLinesWriter
from lightning_ood.tables.table import Row, Table, folded
from lightning_ood.tables.writer import abandon

log = logging.getLogger(__name__)

PREFIX = "input_"
_WRITERS = {suffix: writer for suffix, name in SUFFIXES.items() if (writer := FORMATS[name].writer)}
_FAULTS_SHOWN = 10


@contextmanager
def annotating(
    table: Table, output: str | os.PathLike[str] | None, fields: Mapping[str, type]
) -> Iterator[Callable[[Sequence[Row], Sequence[Mapping[str, Any]]], None]]:
    """Yield `write(rows, added)`, which writes each row's own columns and then its values for `fields`.

    `None` and `-` mean JSON Lines on standard output. A file appears only if the block succeeds.
    """
    destination = _Destination(output, table)
    rename = _Renamer(table.columns, fields)
    columns = [rename(column) for column in table.columns]
    with destination.open() as stream:
        with destination.writing():
            writer = destination.writer(stream, table, columns, fields, destination.folder)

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
    """Yield the same rows, with a warning for the first few that have a fault."""
    faults = 0
    for row in rows:
        faults += bool(row.fault)
        if row.fault and faults <= _FAULTS_SHOWN:
            log.warning("Not scored: %s", row.fault)
        yield row
    if faults > _FAULTS_SHOWN:
        log.warning("%d rows of %s could not be read. Only the first %d are named.", faults, source, _FAULTS_SHOWN)


class _Renamer:
    """Renames input columns that clash with an added field. A new name holds for all rows, even for a late column."""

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


class _Destination:
    """Standard output, a device or pipe, or a file, which is written whole or not at all."""

    def __init__(self, output: str | os.PathLike[str] | None, table: Table) -> None:
        self._path = None if output is None or os.fspath(output) in STANDARD_OUTPUT else expanded(output)
        self._name = str(self._path or "standard output")
        suffix = self._path.suffix.lower() if self._path else ""
        self.writer = _WRITERS.get(suffix, JsonLinesWriter)
        with self.writing():
            found = self._stat()
        self._is_file = found is None or stat.S_ISREG(found.st_mode)
        # Temporary files go beside the output, since the system's folder for them may lie in memory.
        self.folder = self._path.resolve().parent if self._path and self._is_file else None
        if found and self._is_file and table.stat and os.path.samestat(found, table.stat):
            raise UserError(f"Cannot write to {self._name}: it is the input file. Name another with --output.")
        if self._path is None:
            return
        if (found and stat.S_ISDIR(found.st_mode)) or str(output).endswith(("/", os.sep)):
            raise UserError(f"{self._name} is a folder. Name a file with --output, such as {self._path / 'out.csv'}.")
        if self._is_file and suffix not in _WRITERS:
            raise UserError(f"Cannot tell what format {self._name} should have. End it in: {', '.join(_WRITERS)}.")
        if found and not os.access(self._path, os.W_OK):
            raise UserError(f"Cannot write to {self._name}: it is read-only. Name another file with --output.")

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        if self._path is None:
            with self.writing():
                sys.stdout.flush()
            yield sys.stdout.buffer
            return
        with ExitStack() as stack:
            with self.writing():
                # Renaming onto a link would replace the link, and not the file that it names.
                path = stack.enter_context(replacing_output(self._path.resolve())) if self._is_file else self._path
                stream = path.open("wb")
                stack.callback(abandon, stream)
                if self._is_file:
                    with suppress(OSError):
                        shutil.copymode(self._path, path)
            yield stream
            with self.writing():
                stream.close()
                stack.close()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an `OSError` in this block into a message about the output."""
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise UserError(
                f"Cannot write to {self._name}: {error.strerror or error}. "
                "Check the path, its permissions and the free space, or name another place with --output."
            ) from None

    def _stat(self) -> os.stat_result | None:
        # `stat` fails for a file that does not exist yet, and if sys.stdout was replaced by an in-memory stream.
        with suppress(FileNotFoundError, ValueError):
            return self._path.stat() if self._path else os.fstat(sys.stdout.fileno())
        return None
