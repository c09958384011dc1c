"""Readers for the kinds of file that several data sets share."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_ood.catalogue.layout import Row
from lightning_ood.catalogue.source import DataFile, damaged


def plain_lines(source: DataFile) -> Iterator[Row]:
    """One text a line."""
    return (Row(place, line.strip()) for place, line in source.lines())


def label_then_text(source: DataFile) -> Iterator[Row]:
    """A label, a space and the text."""
    for place, line in source.lines():
        label, _, text = line.partition(" ")
        if not text:
            raise damaged(place, "expected a label, a space and a text")
        yield Row(place, text, label)


@dataclass(frozen=True, kw_only=True)
class Tabs:
    """Tab-separated fields, by position. Quotes are part of the text. Several text fields are joined by a space."""

    fields: int
    text: tuple[int, ...]
    second: int | None = None
    label: int | None = None
    header: bool = False
    strip: bool = False

    def __call__(self, source: DataFile) -> Iterator[Row]:
        lines = source.lines()
        if self.header:
            next(lines, None)
        for place, line in lines:
            values = line.split("\t")
            if len(values) != self.fields:
                raise damaged(place, f"expected {self.fields} tab-separated fields, found {len(values)}")
            text = " ".join(values[position] for position in self.text)
            label = None if self.label is None else values[self.label].strip()
            second = "" if self.second is None else values[self.second]
            yield Row(place, text.strip() if self.strip else text, label, second)


def csv_records(
    source: DataFile, needed: Sequence[str], columns: Sequence[str] | None = None, delimiter: str = ","
) -> Iterator[tuple[str, dict[str, str]]]:
    """The place and fields of each record. `columns` names the fields of a file that has no header."""
    reader = csv.reader(io.StringIO(source.text(), newline="\n"), delimiter=delimiter, strict=True)
    # A quoted text may span lines; the place is the line on which its record starts.
    place = source.place(1)
    try:
        for values in filter(None, reader):
            if columns is None:
                columns = values
                if absent := [name for name in needed if name not in columns]:
                    raise damaged(place, f"the header has no column {absent[0]!r}")
            elif len(values) != len(columns):
                raise damaged(place, f"expected {len(columns)} fields, found {len(values)}")
            else:
                yield place, dict(zip(columns, values, strict=True))
            place = source.place(reader.line_num + 1)
    except csv.Error as error:
        raise damaged(place, f"not valid CSV ({error})") from error


@dataclass(frozen=True, kw_only=True)
class Csv:
    """CSV with the usual quoting. Several text columns are joined by a space."""

    text: tuple[str, ...] = ("text",)
    second: str | None = None
    label: str = "label"
    columns: tuple[str, ...] | None = None
    delimiter: str = ","

    def __call__(self, source: DataFile) -> Iterator[Row]:
        needed = [*self.text, *filter(None, [self.second]), self.label]
        for place, record in csv_records(source, needed, self.columns, self.delimiter):
            text = " ".join(record[name] for name in self.text)
            yield Row(place, text, record[self.label].strip(), record[self.second] if self.second else "")


def parse_json(text: str, source: DataFile, place: str | None = None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise damaged(place or source.place(error.lineno), f"not valid JSON ({error.msg})") from error


def json_records(source: DataFile, strings: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The place and fields of each line's object, which must hold a string under each of `strings`."""
    for place, line in source.lines():
        record = parse_json(line, source, place)
        for name in strings:
            if not isinstance(record, dict) or not isinstance(record.get(name), str):
                raise damaged(place, f"expected an object with a string under {name!r}")
        yield place, record


@dataclass(frozen=True, kw_only=True)
class JsonLines:
    """One JSON object a line. Several text fields are joined by a space."""

    text: tuple[str, ...] = ("text",)
    second: str | None = None
    label: str = "label"

    def __call__(self, source: DataFile) -> Iterator[Row]:
        for place, record in json_records(source, [*self.text, *filter(None, [self.second])]):
            text, label = " ".join(record[name] for name in self.text), record.get(self.label)
            yield Row(place, text, None if label is None else str(label), record[self.second] if self.second else "")
