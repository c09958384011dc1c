"""Writing JSON, JSON Lines, CSV and TSV."""

import codecs
import csv
import re
from collections.abc import Iterator
from typing import Any

from lightning_ood.tables import cells
from lightning_ood.tables.writer import GridWriter, Writer

_FORMULA = re.compile(r"[\t\r]|[\s\0\ufeff]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r" *[+-]?(?:\d+(?:[.,]\d+)*\.?|\.\d+)(?:[eE][+-]?\d+)?%? *", re.ASCII)


class JsonLinesWriter(Writer):
    def add(self, number: int, values: dict[str, Any]) -> None:
        self.stream.write(f"{cells.json_text(values)}\n".encode())


class JsonListWriter(Writer):
    _started = False

    def add(self, number: int, values: dict[str, Any]) -> None:
        self.stream.write(f"{',' if self._started else '['}\n{cells.json_text(values)}".encode())
        self._started = True

    def finish(self) -> None:
        self.stream.write(b"\n]\n" if self._started else b"[]\n")


class CsvWriter(GridWriter):
    delimiter = ","

    def cell(self, number: int, column: str, value: Any) -> str:
        return inert(cells.text(value) or "")

    def write(self, header: list[str], rows: Iterator[list[Any]]) -> None:
        # Without a byte-order mark, Excel reads the file in a legacy encoding.
        writer = csv.writer(codecs.getwriter("utf-8-sig")(self.stream), delimiter=self.delimiter)
        writer.writerow(map(inert, header))
        writer.writerows(rows)


class TsvWriter(CsvWriter):
    delimiter = "\t"


def inert(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
