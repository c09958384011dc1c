"""CSV, TSV and plain lines."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.tables import grid
from lightning_ood.tables.decoding import TextFile
from lightning_ood.tables.table import ReadOptions, Table, no_text_column

DELIMITERS = ",;\t|"
MAX_CELL = 1 << 24
"""In characters. It also bounds the memory that an unclosed quote can take."""
# The csv module needs a delimiter even for one column. Strict decoding never yields a lone surrogate.
_NO_DELIMITER = "\ud800"
_QUOTING = 'Put a text that holds a delimiter, quote or line break in double quotes, and write its own quotes as "".'

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: grid.Header
    spaced: bool = False
    quoted: bool = True


def read(path: Path, options: ReadOptions) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    file, suffix = TextFile(path, options.encoding), path.suffix.lower()
    head = list(islice(file, grid.HEADER_ROWS))
    delimiters = DELIMITERS
    if head and (declared := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\s*', head[0], re.IGNORECASE)):
        delimiters, head[0] = declared[1], "\n"
    splits = {delimiter: _split_head(head, delimiter) for delimiter in delimiters}
    layout = _find_layout(head, splits, options.text_column)
    if suffix == ".txt" and not (layout and _is_table(layout, splits[layout.delimiter])):
        return _plain_lines(file, head, options.text_column)
    if layout is None:
        raise no_text_column(str(path), options.text_column, max(map(grid.likely_columns, splits.values()), key=len))
    tabbed = layout.delimiter == "\t"
    if len(layout.header.cells) == 1:
        layout, tabbed = replace(layout, delimiter=_NO_DELIMITER), suffix != ".csv"
    if tabbed and _has_bare_quotes(file, layout):
        layout = replace(layout, quoted=False)
    records = grid.records(str(path), layout.header, _fitting_rows(file, layout))
    return Table(str(path), "line", list(layout.header.names.values()), records, options.text_column)


def _plain_lines(file: TextFile, head: list[str], column: str) -> Table:
    if head and all("\t" in line.strip() for line in head):
        log.warning("%s is read as one text a line. If it is a table, name the column with --text_column.", file.path)
    records = ((number, {column: line.rstrip("\n")}) for number, line in enumerate(file, 1) if line.rstrip("\n"))
    return Table(str(file.path), "line", [column], records, column)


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


def _body(file: TextFile, layout: _Layout) -> Iterator[str]:
    return islice(file, layout.header.number, None)


def _reader(lines: Iterable[str], layout: _Layout) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.spaced,
        strict=True,
    )


def _rows(file: TextFile, layout: _Layout) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row below the header: the number of its first line, its cells and its lines."""
    number, lines = layout.header.number + 1, list[str]()

    def noted() -> Iterator[str]:
        for line in _body(file, layout):
            lines.append(line)
            yield line

    try:
        for cells in _reader(noted(), layout):
            yield number, cells, lines
            number, lines = number + len(lines), []
    except csv.Error as error:
        if "field limit" in str(error):
            cause = (
                f"a cell has over {MAX_CELL:,} characters, or a quote is not closed. Shorten it, or close the quote."
            )
        else:
            cause = f"a quote opens a cell but is not closed at the cell's end. {_QUOTING}"
        raise _QuoteError(f"{file.path}, line {number}: {cause}") from None


class _QuoteError(UserError):
    pass


def _has_bare_quotes(file: TextFile, layout: _Layout) -> bool:
    """Whether quotes are part of the texts, as in most published TSV, or wrap cells, as in a spreadsheet's export.

    One line anywhere can settle it, so this takes a pass of its own.
    """
    width = len(layout.header.cells)

    def is_row(line: str) -> bool:
        return line.count(layout.delimiter) == width - 1

    escaped = re.compile(r'(?:^|\t)"[^"\t]*(?:""[^"\t]*)+"(?:\t|$)')
    if any(escaped.search(line) or not is_row(line) for line in _body(file, layout) if line.strip()):
        return False
    joined = None
    try:
        for number, cells, lines in _rows(file, layout):
            if any(cell.replace('"', '""') not in "".join(lines) for cell in cells if '"' in cell):
                return True
            if len(lines) > 1 and width > 1:
                joined = joined or number
    except _QuoteError:
        return True
    if joined:
        raise UserError(
            f"{file.path}, line {joined}: a quote opens here and closes on a later line, so this could be one row or "
            "several. Remove that quote, or save the file as CSV or JSON Lines."
        )
    return False


def _fitting_rows(file: TextFile, layout: _Layout) -> Iterator[grid.NumberedCells]:
    """Refuse rows wider than the header: their cells may have slipped into the wrong columns."""
    width, named = len(layout.header.cells), max(layout.header.names) + 1
    for number, cells, _ in _rows(file, layout):
        if "".join(cells[named:]).strip() or (len(cells) > width and "".join(cells).strip()):
            raise UserError(
                f"{file.path}, line {number}: {len(cells)} cells, but the header names {named}. "
                f"The delimiter is {layout.delimiter!r}. {_QUOTING} If the cells are right, name every column."
            )
        yield number, cells
