"""Reads the publishers' files into examples. Archives are read as they are, never extracted to disk.

The parsers are those of `tables`, but nothing is guessed here: an entry states each file's form, and a file that
differs from it counts as damaged.
"""

import csv
import gzip
import io
import json
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_ood.corpus.examples import Example
from lightning_ood.errors import UserError
from lightning_ood.tables import ReadOptions, open_table
from lightning_ood.tables.delimited import csv_rows
from lightning_ood.tables.json_files import DECODER, broken_json


def damaged(place: object, cause: str) -> UserError:
    return UserError(f"{place}: {cause}. Correct the file, or replace it with a fresh copy.")


def decode(data: bytes, name: object) -> str:
    """Decode UTF-8, dropping a byte-order mark and turning CRLF into a line feed."""
    try:
        return data.decode("utf-8").removeprefix("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        row = data.count(b"\n", 0, error.start) + 1
        raise damaged(f"{name}, row {row}", f"not UTF-8 text (byte {data[error.start]:#x})") from error


@dataclass(frozen=True)
class DataFile:
    """A file on disk, or the file in that archive whose path ends with `member`."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.member} in {self.path}" if self.member else str(self.path)

    def place(self, row: int) -> str:
        return f"{self}, row {row}"

    def text(self) -> str:
        return decode(self._bytes(), self)

    def lines(self) -> Iterator[tuple[str, str]]:
        """Yield the place and content of each line that is not blank."""
        # Texts hold characters such as U+0085 and U+2028, at which `splitlines` would split too.
        for row, line in enumerate(self.text().split("\n"), start=1):
            if line.strip():
                yield self.place(row), line

    def members(self, wanted: Callable[[str], object]) -> Iterator[tuple[str, bytes]]:
        """Yield the name and content of each wanted file in this archive."""
        with self._reading():
            if self.path.suffix == ".zip":
                with zipfile.ZipFile(self.path) as zipped:
                    yield from ((name, zipped.read(name)) for name in zipped.namelist() if wanted(name))
                return
            with tarfile.open(self.path) as tar:
                for entry in tar:
                    if entry.isfile() and wanted(entry.name) and (stream := tar.extractfile(entry)):
                        yield entry.name, stream.read()

    def _bytes(self) -> bytes:
        if self.member:
            for _, data in self.members(lambda name: f"/{name}".endswith(f"/{self.member}")):
                return data
            raise damaged(self.path, f"the archive holds no {self.member}")
        with self._reading():
            data = self.path.read_bytes()
            return gzip.decompress(data) if self.path.suffix == ".gz" else data

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError) as error:
            raise damaged(self.path, f"cannot be unpacked ({' '.join(str(error).split())})") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror or error}. Check its permissions.") from error


def plain_lines(file: DataFile) -> Iterator[Example]:
    """Read one text per line."""
    return (Example(place, line.strip()) for place, line in file.lines())


def label_then_text(file: DataFile) -> Iterator[Example]:
    """Read lines that hold a label, a space and the text."""
    for place, line in file.lines():
        label, _, text = line.partition(" ")
        if not text:
            raise damaged(place, "expected a label, a space and a text")
        yield Example(place, text, label)


Records = Iterator[tuple[str, dict[Any, Any]]]
"""Each row's place and its fields, by name or by position."""


@dataclass(frozen=True, kw_only=True)
class Fields(ABC):
    """A reader that takes each example from the fields of one row. Several `text` fields are joined by a space."""

    text: tuple[str | int, ...] = ("text",)
    second: str | int | None = None
    label: str | int = "label"
    strip: bool = False

    @abstractmethod
    def records(self, file: DataFile, texts: Sequence[str | int]) -> Records:
        """Parse the file. Every row must have a string in each of the fields `texts`."""

    def __call__(self, file: DataFile) -> Iterator[Example]:
        for place, record in self.records(file, self.text if self.second is None else (*self.text, self.second)):
            text, label = " ".join(record[name] for name in self.text), record.get(self.label)
            label = None if label is None else str(label).strip()
            yield Example(place, text.strip() if self.strip else text, label, second=record.get(self.second))


@dataclass(frozen=True, kw_only=True)
class Tabs(Fields):
    """Tab-separated fields, named by their position. Quotes are part of the text."""

    fields: int
    header: bool = False

    def records(self, file: DataFile, texts: Sequence[str | int]) -> Records:
        for place, line in islice(file.lines(), 1 if self.header else 0, None):
            if len(values := line.split("\t")) != self.fields:
                raise damaged(place, f"expected {self.fields} tab-separated fields, found {len(values)}")
            yield place, dict(enumerate(values))


@dataclass(frozen=True, kw_only=True)
class Csv(Fields):
    """CSV with the usual quoting. `columns` names the fields of a file that has no header."""

    columns: tuple[str, ...] | None = None

    def records(self, file: DataFile, texts: Sequence[str | int]) -> Records:
        columns: Sequence[str] | None = self.columns
        for number, values, _ in csv_rows(io.StringIO(file.text(), newline="\n")):
            place = file.place(number)
            if isinstance(values, csv.Error):
                raise damaged(place, f"not valid CSV ({values})")
            if not values:
                continue
            if columns is None:
                columns = values
                if absent := [name for name in (*texts, self.label) if name not in columns]:
                    raise damaged(place, f"the header has no column {absent[0]!r}")
            elif len(values) != len(columns):
                raise damaged(place, f"expected {len(columns)} fields, found {len(values)}")
            else:
                yield place, dict(zip(columns, values, strict=True))


class JsonLines(Fields):
    """One JSON object per line."""

    def records(self, file: DataFile, texts: Sequence[str | int]) -> Records:
        for place, line in file.lines():
            record = parse_json(line, file, place)
            for name in texts:
                if not isinstance(record, dict) or not isinstance(record.get(name), str):
                    raise damaged(place, f"expected an object with a string under {name!r}")
            yield place, record


class Parquet(Fields):
    def records(self, file: DataFile, texts: Sequence[str | int]) -> Records:
        try:
            with open_table(file.path, ReadOptions(str(texts[0]))) as table:
                columns = {name: table.column(str(name)) for name in (*texts, self.label)}
                for row in table:
                    yield file.place(row.number), {name: row.values[column] for name, column in columns.items()}
        except UserError as error:
            raise damaged(file, f"not a Parquet file with the columns {[*texts, self.label]}") from error


def parse_json(text: str, file: DataFile, place: str | None = None) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise damaged(place or file.place(error.lineno), broken_json(error)) from error
