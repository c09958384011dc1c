"""Writing Excel workbooks."""

import datetime
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

from lightning_ood.tables import cells
from lightning_ood.tables.writer import GridWriter, OutputLayout

MAX_ROWS = 1_048_576
MAX_CELL = 32_767
_DIGITS = 15
"""How many digits of a number Excel keeps."""
_PLAIN_NUMBER = re.compile(r"0|-?[1-9]\d*|-?(?:0|[1-9]\d*)\.\d*[1-9]", re.ASCII)
"""Numbers that Excel shows as they are written, unlike `007` and `1.0`."""


class WorkbookWriter(GridWriter):
    def __init__(self, stream: BinaryIO, layout: OutputLayout) -> None:
        self._texts = {layout.columns[layout.table.columns.index(layout.table.text_column)], *layout.fields}
        self._names = set[str]()
        self.layout = layout
        for name in layout.columns:
            self._check_name(None, name)
        super().__init__(stream, layout)

    def add(self, number: int, values: dict[str, Any]) -> None:
        if self.count + 1 >= MAX_ROWS:
            raise self.refusal(number, f"a workbook holds only {MAX_ROWS - 1:,} rows below its header")
        for name in values:
            self._check_name(number, name)
        super().add(number, values)

    def cell(self, number: int, column: str, value: Any) -> Any:
        if _is_excel_time(value):
            return value
        if isinstance(value, Decimal) and len(value.as_tuple().digits) <= _DIGITS:
            return float(value)
        value = cells.scalar(value)
        if value is None or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, int) and abs(value) < 10**_DIGITS:
            return value
        text = str(value)
        untyped = not self.layout.table.typed and column not in self._texts
        if untyped and _PLAIN_NUMBER.fullmatch(text) and sum(map(str.isdigit, text)) <= _DIGITS:
            return float(text)
        return self._storable(number, repr(column), text)

    def write(self, header: list[str], rows: Iterator[list[Any]]) -> None:
        from openpyxl import Workbook
        from openpyxl.cell import WriteOnlyCell
        from openpyxl.writer.excel import ExcelWriter

        book = Workbook(write_only=True)
        sheet = book.create_sheet("Sheet1")

        def as_text(text: str) -> Any:
            cell = WriteOnlyCell(sheet, text)
            cell.data_type = "s"  # openpyxl takes `=...` for a formula, and `#N/A` for an error.
            if text.startswith(("=", "+", "-", "@")):
                cell.quotePrefix = True  # It then stays a text when it is edited, too.
            return cell

        try:
            for row in chain([list(map(_escaped, header))], rows):
                sheet.append([as_text(value) if isinstance(value, str) else value for value in row])
            # Workbook.save leaves its archive open on a full disk, to fail again when it is collected.
            with ZipFile(self.stream, "w", ZIP_DEFLATED) as archive:
                ExcelWriter(book, archive).write_data()
        finally:
            with suppress(Exception):
                sheet.close()

    def _check_name(self, number: int | None, name: str) -> None:
        if name not in self._names:
            self._storable(number, f"the column name {name[:60]!r}", cells.encodable(name))
            self._names.add(name)

    def _storable(self, number: int | None, what: str, text: str) -> str:
        if found := cells.CONTROL.search(text):
            raise self.refusal(number, f"{what} has the control character {found[0]!r}, which a workbook cannot hold")
        text = _escaped(text)
        if len(text.encode("utf-16-le")) > 2 * MAX_CELL:
            raise self.refusal(number, f"{what} is longer than the {MAX_CELL:,} characters of a workbook's cell")
        return text


def _escaped(text: str) -> str:
    """Excel would read `_x0041_` as `A`."""
    return re.sub("_(?=x[0-9A-Fa-f]{4}_)", "_x005F_", text)


def _is_excel_time(value: Any) -> bool:
    """Excel has no time zones, and no days before 1900."""
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    return is_time and getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
