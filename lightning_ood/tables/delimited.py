"""CSV, TSV and plain lines."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from lightning_ood.errors import UserError
from lightning_ood.tables import grid
from lightning_ood.tables.decoding import TextFile
from lightning_ood.tables.table import Contents, RawRow, ReadOptions, no_text_column

DELIMITERS = ",;\t|"
MAX_CELL = 1 << 24
"""In characters. It also bounds the memory that an unclosed quote can take."""
# The csv module needs a delimiter even for one column. Strict decoding never yields a lone surrogate.
_NO_DELIMITER = "\ud800"
_QUOTING = 'Put a text that holds a delimiter, quote or line break in double quotes, and write its own quotes as "".'
_UNCLOSED = f"a quote opens a cell but is not closed at the cell's end. {_QUOTING}"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: grid.Header
    spaced: bool = False
    quoted: bool | None = True
    """Whether quotes wrap cells. If nothing shows it (None), they are taken to."""

    def is_row(self, line: str) -> bool:
        return line.count(self.delimiter) == len(self.header.cells) - 1


def read(file: TextFile, options: ReadOptions, lenient: bool) -> Contents:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    head = list(islice(file.ahead(), grid.HEADER_ROWS))
    delimiters = DELIMITERS
    if head and (declared := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\s*', head[0], re.IGNORECASE)):
        delimiters, head[0] = declared[1], "\n"
    splits = {delimiter: _split_head(head, delimiter) for delimiter in delimiters}
    layout = _find_layout(head, splits, options.text_column)
    bare = options.format == "txt" and options.bare_texts
    if bare and not (layout and _is_table(layout, splits[layout.delimiter])):
        return _plain_lines(file, head, options.text_column, blanks=lenient)
    if layout is None:
        raise no_text_column(file.name, options.text_column, max(map(grid.likely_columns, splits.values()), key=len))
    tabbed = layout.delimiter == "\t"
    if len(layout.header.cells) == 1:
        layout, tabbed = replace(layout, delimiter=_NO_DELIMITER), options.format != "csv"
    if tabbed:
        layout = replace(layout, quoted=_quotes_wrap_cells(file, layout))
    records = grid.records(file.name, layout.header, _checked_rows(file, layout))
    return Contents(file.name, "line", list(layout.header.names.values()), records, typed=False)


def _plain_lines(file: TextFile, head: list[str], column: str, blanks: bool) -> Contents:
    if head and all("\t" in line.strip() for line in head):
        log.warning("%s is read as one text a line. If it is a table, name the column with --text_column.", file.name)
    texts = enumerate((line.rstrip("\n") for line in file), 1)
    records = (RawRow(number, {column: text}) for number, text in texts if text or blanks)
    return Contents(file.name, "line", [column], records, typed=False)


def _split_head(head: list[str], delimiter: str) -> list[grid.NumberedCells]:
    """The first rows under the number of their last line, forgivingly, since the delimiter may be the wrong one."""
    reader, rows = csv.reader(head, delimiter=delimiter, skipinitialspace=True), list[grid.NumberedCells]()
    with suppress(csv.Error):
        rows.extend((reader.line_num, cells) for cells in reader)
    return rows


def _find_layout(head: list[str], splits: dict[str, list[grid.NumberedCells]], text_column: str) -> _Layout | None:
    """The delimiter under which the earliest row names the text column."""
    found = [_Layout(key, header) for key, rows in splits.items() if (header := grid.find_header(rows, text_column))]
    if not found:
        return None
    layout = min(found, key=lambda layout: (layout.header.number, -len(layout.header.cells)))
    # A header typed as `label, text` shows that a space after the delimiter is no part of the cell.
    first, *others = head[layout.header.number - 1].split(layout.delimiter)
    spaced = bool(others) and first == first.strip() and all(cell.startswith(" ") for cell in others)
    return replace(layout, spaced=spaced)


def _is_table(layout: _Layout, head: list[grid.NumberedCells]) -> bool:
    """Tell a header from a line of prose such as `Call, text, or write` or `text`."""
    header = layout.header
    if len(header.cells) == 1:
        return not header.titles or not dict(head).get(header.number - 1)
    fits = [len(cells) == len(header.cells) for number, cells in head if number > header.number and cells]
    return layout.delimiter == "\t" or 2 * sum(fits) > len(fits)


def _body(lines: Iterable[str], layout: _Layout) -> Iterator[str]:
    return islice(lines, layout.header.number, None)


def _reader(lines: Iterable[str], layout: _Layout) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_NONE if layout.quoted is False else csv.QUOTE_MINIMAL,
        skipinitialspace=layout.spaced,
        strict=True,
    )


def _rows(source: Iterable[str], layout: _Layout) -> Iterator[tuple[int, list[str] | csv.Error, list[str]]]:
    """Each row below the header: the number of its first line, its cells or why it has none, and its lines."""
    number, lines = layout.header.number + 1, list[str]()

    def noted() -> Iterator[str]:
        for line in _body(source, layout):
            lines.append(line)
            yield line

    reader = _reader(noted(), layout)
    while True:
        try:
            yield number, next(reader), lines
        except csv.Error as error:
            yield number, error, lines
        except StopIteration:
            return
        number, lines = number + len(lines), []


def _quotes_wrap_cells(file: TextFile, layout: _Layout) -> bool | None:
    """Whether quotes wrap cells, as in a spreadsheet's export, or are part of the texts, as in most published TSV.

    One line anywhere can settle it, so this takes a pass of its own.
    """
    escaped = re.compile(r'(?:^|\t)"[^"\t]*(?:""[^"\t]*)+"(?:\t|$)')
    if any(escaped.search(line) or not layout.is_row(line) for line in _body(file.ahead(), layout) if line.strip()):
        return True
    for _, cells, lines in _rows(file.ahead(), layout):
        if isinstance(cells, csv.Error):
            # What can be seen of a pipe may end inside a cell of a few lines.
            cut = "end of data" in str(cells) and len(lines) < grid.HEADER_ROWS and file.is_cut()
            return None if cut else False
        if any(cell.replace('"', '""') not in "".join(lines) for cell in cells if '"' in cell):
            return False
    return None


def _checked_rows(file: TextFile, layout: _Layout) -> Iterator[grid.CheckedCells]:
    """The rows with their faults. A fault that leaves in doubt where the next row starts is raised."""
    width, named = len(layout.header.cells), max(layout.header.names) + 1
    for number, cells, lines in _rows(file, layout):
        if isinstance(cells, csv.Error):
            if "field limit" in str(cells):
                raise UserError(
                    f"{file.name}, line {number}: a cell has over {MAX_CELL:,} characters, or a quote is not closed. "
                    "Shorten it, or close the quote."
                )
            if len(lines) > 1 or lines[0].count('"') % 2:
                raise UserError(f"{file.name}, line {number}: {_UNCLOSED}")
            yield number, lines[0].rstrip("\n"), _UNCLOSED
        elif layout.quoted is None and min(len(lines), width) > 1 and all(map(layout.is_row, filter(str.strip, lines))):
            raise UserError(
                f"{file.name}, line {number}: a quote opens here and closes on a later line, so this could be one row "
                "or several. Remove that quote, or save the file as CSV or JSON Lines."
            )
        elif "".join(cells[named:]).strip() or (len(cells) > width and "".join(cells).strip()):
            # The cells may have slipped into the wrong columns.
            fault = (
                f"{len(cells)} cells, but the header names {named}. "
                f"The delimiter is {layout.delimiter!r}. {_QUOTING} If the cells are right, name every column."
            )
            yield number, cells, fault
        else:
            yield number, cells, None
