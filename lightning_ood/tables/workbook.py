"""Reads and writes Excel workbooks."""

import datetime
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from decimal import Decimal
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from lightning_ood.errors import UserError, unknown
from lightning_ood.tables import grid
from lightning_ood.tables.inputs import Input
from lightning_ood.tables.table import ReadOptions, Table, no_text_column, same_name
from lightning_ood.tables.writer import CONTROL, GridWriter, encodable, scalar

MAX_ROWS = 1_048_576
MAX_CELL = 32_767
_DIGITS = 15  # How many digits of a number Excel keeps.
# Numbers that Excel shows as they are written, unlike `007` and `1.0`.
_PLAIN_NUMBER = re.compile(r"0|-?[1-9]\d*|-?(?:0|[1-9]\d*)\.\d*[1-9]", re.ASCII)


def read(file: Input, options: ReadOptions) -> Table:
    path = file.require_file("an Excel workbook")
    sheet, header = _choose_sheet(path, options)
    source = _source(path, sheet)
    text_index = next(index for index, name in header.names.items() if same_name(name, options.text_column))

    def rows() -> Iterator[grid.CheckedCells]:
        # A formula that was never calculated looks like an empty cell unless the formulas are read as well.
        with _open(path) as results, _open(path, results=False) as formulas:
            both = zip(_cells(results[sheet]), _cells(formulas[sheet]), strict=True)
            merged, above = _merged_downwards(path, results[sheet]), list[Any]()
            for number, (cells, typed) in enumerate(both, 1):
                values, fault = _values(cells), None
                if any(value is not None for value in values):
                    if number in merged and number > header.number + 1:
                        values = _with_merged_cells(values, above, merged[number] - {text_index})
                    above = values
                if text_index < len(cells) and _failed(cells[text_index], typed[text_index]):
                    written = getattr(typed[text_index].value, "text", typed[text_index].value)  # An array formula.
                    values[text_index] = values[text_index] or written
                    fault = (
                        f"the text is an error or a formula with no result ({written}). "
                        "Type it again as text, or recalculate and save the workbook."
                    )
                yield number, values, fault

    records = grid.records(source, header, rows())
    return Table(source, "row", list(header.names.values()), records, options, spreadsheet=True)


def _choose_sheet(path: Path, options: ReadOptions) -> tuple[str, grid.Header]:
    """Return the sheet that was asked for, or else the one visible sheet with the text column, and its header."""
    with _open(path) as book:
        if options.sheet is None:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"] or book.worksheets
        else:
            sheets = [sheet for sheet in book.worksheets if same_name(sheet.title, options.sheet)]
        if not sheets:
            raise UserError(f"{path}: {unknown('sheet', options.sheet, (sheet.title for sheet in book.worksheets))}")
        heads = {
            sheet.title: list(enumerate(map(_values, islice(_cells(sheet), grid.HEADER_ROWS)), 1)) for sheet in sheets
        }
    found = {name: header for name, head in heads.items() if (header := grid.find_header(head, options.text_column))}
    if len(found) > 1:
        raise UserError(
            f"{path}: the sheets {', '.join(map(repr, found))} each have a column {options.text_column!r}. "
            "Choose one with --sheet."
        )
    if not found:
        columns = {name: grid.likely_columns(head) for name, head in heads.items()}
        widest = max(columns, key=lambda name: len(columns[name]))
        raise no_text_column(_source(path, widest), options, columns[widest])
    return found.popitem()


@contextmanager
def _open(path: Path, results: bool = True) -> Iterator[Any]:
    from openpyxl import load_workbook

    try:
        with path.open("rb") as stream:
            # openpyxl warns of styles and extensions that it drops, none of which holds a value.
            with warnings.catch_warnings(action="ignore"):
                book = load_workbook(stream, read_only=True, data_only=results)
            with closing(book):
                yield book
    except UserError:
        raise
    except Exception as error:  # Damage surfaces as any error of the zip, zlib and XML modules, or a missing key.
        raise UserError(
            f"{path} is damaged, has a password or is not an Excel workbook ({error}). Save it again as .xlsx or CSV."
        ) from None


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some writers record too small a size, which would cut rows off.
    return sheet.iter_rows()


def _merged_downwards(path: Path, sheet: Any) -> defaultdict[int, set[int]]:
    """Return, for each row's number, the positions of its cells that are merged with the cell above."""
    from openpyxl.utils import range_boundaries

    merged, rest = defaultdict(set), b""
    # openpyxl tells of merged cells only if it holds the whole workbook in memory.
    with ZipFile(path) as archive, archive.open(sheet._worksheet_path) as stream:
        while block := stream.read(1 << 16):
            whole_tags, _, rest = (rest + block).rpartition(b">")
            for cells in re.findall(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', whole_tags):
                column, top, _, bottom = range_boundaries(cells.decode())
                for number in range(top + 1, bottom + 1):
                    merged[number].add(column - 1)
    return merged


def _with_merged_cells(values: list[Any], above: list[Any], merged: set[int]) -> list[Any]:
    """Only the first row of a merged cell stores its value, such as a label that stands beside several texts."""
    return [upper if index in merged else own for index, (own, upper) in enumerate(zip_longest(values, above))]


def _values(cells: Any) -> list[Any]:
    return [_unescaped(cell.value) if isinstance(cell.value, str) else cell.value for cell in cells]


def _unescaped(text: str) -> str:
    """Undo Excel's escapes for a carriage return and an underscore, which openpyxl leaves in place."""
    return re.sub("_x000D_\n?|(_)x005F_", lambda escape: escape[1] or "\n", text)


def _failed(result: Any, typed: Any) -> bool:
    return result.data_type == "e" or (typed.data_type == "f" and result.data_type == "n" and result.value is None)


def _source(path: Path, sheet: str) -> str:
    return f"{path}, sheet {sheet!r}"


class WorkbookWriter(GridWriter):
    def __post_init__(self) -> None:
        self._texts = {self.input_columns[self.table.columns.index(self.table.text_column)], *self.fields}
        self._names = set[str]()
        for name in self.input_columns:
            self._check_name(None, name)
        super().__post_init__()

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
        value = scalar(value)
        if value is None or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, int) and abs(value) < 10**_DIGITS:
            return value
        text = str(value)
        untyped = not self.table.typed and column not in self._texts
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
            self._storable(number, f"the column name {name[:60]!r}", encodable(name))
            self._names.add(name)

    def _storable(self, number: int | None, what: str, text: str) -> str:
        if found := CONTROL.search(text):
            raise self.refusal(number, f"{what} has the control character {found[0]!r}, which a workbook cannot hold")
        text = _escaped(text)
        if len(text.encode("utf-16-le")) > 2 * MAX_CELL:
            raise self.refusal(number, f"{what} is longer than the {MAX_CELL:,} characters of a workbook's cell")
        return text


def _escaped(text: str) -> str:
    """Escape what looks like one of Excel's escapes, since it would read `_x0041_` as `A`."""
    return re.sub("_(?=x[0-9A-Fa-f]{4}_)", "_x005F_", text)


def _is_excel_time(value: Any) -> bool:
    """Return whether Excel can store `value` as a time. It has no time zones, and no days before 1900."""
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    return is_time and getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
