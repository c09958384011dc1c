"""Reads CSV, TSV and files with one text per line, and writes CSV and TSV."""

import codecs
import csv
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from lightning_ood.errors import UserError
from lightning_ood.tables import grid, migrating
from lightning_ood.tables.apostrophes import inert
from lightning_ood.tables.inputs import Input
from lightning_ood.tables.table import ReadOptions, Table, no_text_column, same_name
from lightning_ood.tables.writer import GridWriter, cell_string

DELIMITERS = ",;\t|"
MAX_CELL = 1 << 24  # In characters. It also bounds the memory that an unclosed quote can take.
# The csv module needs a delimiter even for one column. This lone surrogate never occurs in strictly decoded text.
_NO_DELIMITER = "\ud800"
_QUOTING = 'Put a text that holds a delimiter, quote or line break in double quotes, and write its own quotes as "".'
_UNCLOSED = f"a quote opens a cell but is not closed at the cell's end. {_QUOTING}"
_COLUMN_NAME = re.compile(r"(?:(?!__label__)[^\W\d][\w.-]{0,29}(?: [\w.-]{1,30})?)?")  # Up to two words, or none.

log = logging.getLogger(__name__)


_ParsedRow = tuple[int, list[str] | csv.Error, list[str]]
"""The number of a row's first line, its cells or the error that it caused, and its lines."""


@dataclass(frozen=True)
class _Dialect:
    """How one file is written. `quoted` says whether quotes wrap cells; None means unknown, and is read as True."""

    delimiter: str
    header: grid.Header
    spaced: bool = False
    quoted: bool | None = True

    def is_row(self, line: str) -> bool:
        return line.count(self.delimiter) == len(self.header.cells) - 1

    def rows(self, lines: Iterable[str]) -> Iterator[_ParsedRow]:
        """Parse the lines below the header."""
        quoting = csv.QUOTE_NONE if self.quoted is False else csv.QUOTE_MINIMAL
        body, first = islice(lines, self.header.number, None), self.header.number + 1
        return csv_rows(body, first, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.spaced)


def read(file: Input, options: ReadOptions) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    head = list(islice(file.preview(), grid.HEADER_ROWS))
    delimiters = DELIMITERS
    if head and (declared := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\s*', head[0], re.IGNORECASE)):
        delimiters, head[0] = declared[1], "\n"
    heads = {delimiter: _split_head(head, delimiter) for delimiter in delimiters}
    dialect = _find_dialect(head, heads, options.text_column)
    may_be_plain = options.format == "txt" and not options.pairs
    if may_be_plain and not (dialect and _is_table(dialect, heads[dialect.delimiter])):
        return (
            migrating.read_fasttext(file, options) if migrating.is_fasttext(head) else _plain_lines(file, head, options)
        )
    if dialect is None:
        raise no_text_column(file.name, options, max(map(grid.likely_columns, heads.values()), key=len))
    tabbed = dialect.delimiter == "\t"
    if len(dialect.header.cells) == 1:
        dialect, tabbed = replace(dialect, delimiter=_NO_DELIMITER), options.format != "csv"
    if tabbed:
        dialect = replace(dialect, quoted=_quotes_wrap_cells(file, dialect))
    records = grid.records(file.name, dialect.header, _checked_rows(file, dialect))
    return Table(
        file.name, "line", list(dialect.header.names.values()), records, options, typed=False, spreadsheet=True
    )


def refuse_table_without_texts(file: Input, options: ReadOptions) -> None:
    """Refuse to take whole lines for texts if they have a header, which only lacks the text column."""
    head = list(islice(file.preview(), grid.HEADER_ROWS))
    for delimiter in DELIMITERS:
        rows = [cells for _, cells in _split_head(head, delimiter) if cells]
        if len(rows) < 3 or len(rows[0]) < 2 or f"{delimiter} " in head[0]:
            continue
        is_header = all(map(_COLUMN_NAME.fullmatch, rows[0])) and all(len(row) == len(rows[0]) for row in rows[:-1])
        if is_header and not any(same_name(cell, options.text_column) for cell in rows[0]):
            remedy = "If each whole line is a text, give --format txt."
            raise UserError(f"{no_text_column(file.name, options, rows[0])} {remedy}")


def _plain_lines(file: Input, head: list[str], options: ReadOptions) -> Table:
    if head and all("\t" in line.strip() for line in head):
        log.warning("%s is read as one text per line. If it is a table, name the column with --text_column.", file.name)
    texts = enumerate((line.rstrip("\n") for line in file.lines()), 1)
    records = ((number, text, None) for number, text in texts if text or options.lenient)
    return Table(file.name, "line", [options.text_column], records, options, typed=False)


def _split_head(head: list[str], delimiter: str) -> list[grid.NumberedCells]:
    """Parse the first rows, each numbered by its last line. Errors are ignored, as the delimiter may be wrong."""
    reader, rows = csv.reader(head, delimiter=delimiter, skipinitialspace=True), list[grid.NumberedCells]()
    with suppress(csv.Error):
        rows.extend((reader.line_num, cells) for cells in reader)
    return rows


def _find_dialect(head: list[str], heads: dict[str, list[grid.NumberedCells]], text_column: str) -> _Dialect | None:
    """Try each delimiter, and choose the one that finds a header with the text column in the earliest row."""
    found = [_Dialect(key, header) for key, rows in heads.items() if (header := grid.find_header(rows, text_column))]
    if not found:
        return None
    dialect = min(found, key=lambda dialect: (dialect.header.number, -len(dialect.header.cells)))
    # A header typed as `label, text` shows that a space after the delimiter is not part of the cell.
    first, *others = head[dialect.header.number - 1].split(dialect.delimiter)
    spaced = bool(others) and first == first.strip() and all(cell.startswith(" ") for cell in others)
    return replace(dialect, spaced=spaced)


def _is_table(dialect: _Dialect, head: list[grid.NumberedCells]) -> bool:
    """Tell a header from a line of prose such as `Call, text, or write` or `text`."""
    header = dialect.header
    if len(header.cells) == 1:
        return not header.titles
    fits = [len(cells) == len(header.cells) for number, cells in head if number > header.number and cells]
    return dialect.delimiter == "\t" or 2 * sum(fits) > len(fits)


def csv_rows(lines: Iterable[str], number: int = 1, **dialect: Any) -> Iterator[_ParsedRow]:
    """Parse strict CSV whose first line has this `number`. An error in one row does not end the iteration."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    used: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            used.append(line)
            yield line

    reader = csv.reader(recorded(), strict=True, **dialect)
    while True:
        try:
            yield number, next(reader), used
        except csv.Error as error:
            yield number, error, used
        except StopIteration:
            return
        number, used = number + len(used), []


def _quotes_wrap_cells(file: Input, dialect: _Dialect) -> bool | None:
    """Tell whether quotes wrap cells, as in a spreadsheet's export, or belong to the texts, as in most published TSV.

    Any line may settle it, so this reads the file an extra time. None means that no line did.
    Both kinds are common, and `csv.Sniffer`, pyarrow and CleverCSV each misread real files of the second.
    """
    escaped = re.compile(r'(?:^|\t)"[^"\t]*(?:""[^"\t]*)+"(?:\t|$)')
    body = islice(file.preview(), dialect.header.number, None)
    if any(escaped.search(line) or not dialect.is_row(line) for line in body if line.strip()):
        return True
    rows = dialect.rows(file.preview())
    for _, cells, lines in rows:
        if isinstance(cells, csv.Error):
            # A pipe's preview may end inside a quoted cell of a few lines.
            unfinished = "".join(lines).count('"') % 2 and len(lines) < grid.HEADER_ROWS and not next(rows, None)
            return None if unfinished and file.preview_is_partial() else False
        if any(cell.replace('"', '""') not in "".join(lines) for cell in cells if '"' in cell):
            return False
    return None


def _checked_rows(file: Input, dialect: _Dialect) -> Iterator[grid.CheckedCells]:
    """Yield each row with its fault, if any. A fault that hides where the next row starts is raised instead."""
    width, named = len(dialect.header.cells), max(dialect.header.names) + 1
    for number, cells, lines in dialect.rows(file.lines()):
        if isinstance(cells, csv.Error):
            if sum(map(len, lines)) > MAX_CELL:
                raise UserError(
                    f"{file.name}, line {number}: a cell has over {MAX_CELL:,} characters, or a quote is not closed. "
                    "Shorten it, or close the quote."
                )
            if len(lines) > 1 or lines[0].count('"') % 2:
                raise UserError(f"{file.name}, line {number}: {_UNCLOSED}")
            yield number, lines[0].rstrip("\n"), _UNCLOSED
        elif (
            dialect.quoted is None and min(len(lines), width) > 1 and all(map(dialect.is_row, filter(str.strip, lines)))
        ):
            raise UserError(
                f"{file.name}, line {number}: a quote opens here and closes on a later line, so this could be one row "
                "or several. Remove that quote, or save the file as CSV or JSON Lines."
            )
        elif "".join(cells[named:]).strip() or (len(cells) > width and "".join(cells).strip()):
            # The cells may have slipped into the wrong columns.
            fault = (
                f"{len(cells)} cells, but the header names {named}. "
                f"The delimiter is {dialect.delimiter!r}. {_QUOTING} If the cells are right, name every column."
            )
            yield number, cells, fault
        else:
            yield number, cells, None


class CsvWriter(GridWriter):
    delimiter = ","

    def cell(self, number: int, column: str, value: Any) -> str:
        return inert(cell_string(value) or "")

    def write(self, header: list[str], rows: Iterator[list[Any]]) -> None:
        # Without a byte-order mark, Excel reads the file in a legacy encoding.
        writer = csv.writer(codecs.getwriter("utf-8-sig")(self.stream), delimiter=self.delimiter)
        writer.writerow(map(inert, header))
        writer.writerows(rows)


class TsvWriter(CsvWriter):
    delimiter = "\t"
