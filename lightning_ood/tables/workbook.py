"""Excel workbooks."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_ood.errors import UserError, unknown
from lightning_ood.tables import grid
from lightning_ood.tables.sources import ByteSource, seekable
from lightning_ood.tables.table import Contents, ReadOptions, no_text_column, same_name


def read(file: ByteSource, options: ReadOptions) -> Contents:
    path = seekable(file, "an Excel workbook")
    sheet, header = _choose_sheet(path, options)
    source = _source(path, sheet)
    text_index = next(index for index, name in header.names.items() if same_name(name, options.text_column))

    def rows() -> Iterator[grid.CheckedCells]:
        # A formula that was never calculated looks like an empty cell unless the formulas are read as well.
        with _open(path) as results, _open(path, results=False) as formulas:
            for number, (cells, typed) in enumerate(
                zip(_cells(results[sheet]), _cells(formulas[sheet]), strict=True), 1
            ):
                values, fault = _values(cells), None
                if text_index < len(cells) and _failed(cells[text_index], typed[text_index]):
                    written = getattr(typed[text_index].value, "text", typed[text_index].value)  # An array formula.
                    values[text_index] = values[text_index] or written
                    fault = (
                        f"the text is an error or a formula with no result ({written}). "
                        "Type it again as text, or recalculate and save the workbook."
                    )
                yield number, values, fault

    return Contents(source, "row", list(header.names.values()), grid.records(source, header, rows()))


def _choose_sheet(path: Path, options: ReadOptions) -> tuple[str, grid.Header]:
    """The sheet that was asked for, or else the one visible sheet that has the text column."""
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
        raise no_text_column(_source(path, widest), options.text_column, columns[widest])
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


def _values(cells: Any) -> list[Any]:
    return [_unescaped(cell.value) if isinstance(cell.value, str) else cell.value for cell in cells]


def _unescaped(text: str) -> str:
    """openpyxl leaves Excel's escapes for a carriage return and an underscore in place."""
    return re.sub("_x000D_\n?|(_)x005F_", lambda escape: escape[1] or "\n", text)


def _failed(result: Any, typed: Any) -> bool:
    return result.data_type == "e" or (typed.data_type == "f" and result.data_type == "n" and result.value is None)


def _source(path: Path, sheet: str) -> str:
    return f"{path}, sheet {sheet!r}"
