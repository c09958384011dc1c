"""The table of file formats, and the functions that open a file in any of them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lightning_ood.errors import UserError, unknown
from lightning_ood.tables import delimited, json_files, migrating, parquet, rasa, workbook
from lightning_ood.tables.faults import RowFaults
from lightning_ood.tables.inputs import Input, expanded, open_input
from lightning_ood.tables.table import ReadOptions, Record, Table, folded
from lightning_ood.tables.writer import Writer


class Format(NamedTuple):
    """How a format is read and written. `signature` is the first four bytes of a binary format."""

    read: Callable[[Input, ReadOptions], Table]
    writer: type[Writer] | None = None
    signature: bytes | None = None


# To add a format, see "A file format" in `docs/extending.md`. A format's name is also its file suffix.
FORMATS = {
    "csv": Format(delimited.read, delimited.CsvWriter),
    "tsv": Format(delimited.read, delimited.TsvWriter),
    "txt": Format(delimited.read),
    "json": Format(json_files.read, json_files.JsonListWriter),
    "jsonl": Format(json_files.read, json_files.JsonLinesWriter),
    "parquet": Format(parquet.read, parquet.ParquetWriter, b"PAR1"),
    "xlsx": Format(workbook.read, workbook.WorkbookWriter, b"PK\x03\x04"),
    "yaml": Format(rasa.read),
    "fasttext": Format(migrating.read_fasttext),
}
SUFFIXES = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".yml": "yaml"}
_DEFAULTS = ReadOptions()


@contextmanager
def open_table(
    path: str | os.PathLike[str], options: ReadOptions = _DEFAULTS, lenient: bool = False
) -> Iterator[Table]:
    """Stream the rows of a file, a pipe, Rasa's `data` folder or a folder of classes; `-` is standard input.

    A fault in a row raises `UserError`, at the latest when iteration reaches it. If `lenient`, it becomes the row's
    `fault` instead, and the blank lines of a file with one text per line count as rows.
    """
    name = options.format and SUFFIXES.get("." + options.format.lower().removeprefix("."))
    if options.format is not None and not name:
        raise unknown("format", options.format, FORMATS)
    options = replace(options, lenient=lenient or options.lenient)
    if os.fspath(path) and os.path.isdir(folder := expanded(path)):  # noqa: PTH112
        if files := rasa.nlu_files(folder):
            yield read_together(str(folder), files, replace(options, format="yaml"))
            return
        if files := migrating.class_files(folder):
            yield migrating.read_folder(folder, files, options)
            return
    with open_input(path, options.encoding) as file:
        name = name or SUFFIXES.get(file.path.suffix.lower()) or _format_of_content(file, options)
        if name == "txt" and not options.format:
            delimited.refuse_table_without_texts(file, options)
        table = FORMATS[name].read(file, replace(options, format=name))
        table.stat = file.stat()
        with closing(table.records):
            yield table


def read_together(source: str, paths: Sequence[Path], options: ReadOptions) -> Table:
    """Read several files into one table, which messages call `source`. Each row keeps its own place."""
    columns: dict[str, str] = {}  # Files may differ in the letter case of a column.
    records: list[Record] = []
    places: list[str] = []
    for path in paths:
        with open_table(path, options) as table:
            names = {name: columns.setdefault(folded(name), name) for name in table.columns}
            for number, cells, fault in table.records:
                if isinstance(cells, dict):
                    cells = {names.get(name, name): table.meant(cell) for name, cell in cells.items()}
                places.append(table.where(number))
                records.append((len(places), cells, fault))
    stream = (record for record in records)
    return Table(source, "row", list(columns.values()), stream, options, typed=False, places=places)


def read_texts(path: str | os.PathLike[str], options: ReadOptions = _DEFAULTS) -> list[str]:
    """Return all texts of a file, in order. Blank rows are skipped; a row that lacks only its text is an error."""
    texts, faults = [], RowFaults()
    with open_table(path, options) as table:
        no_text = f"the row has no text in {table.text_column!r}. Fill it in or delete the row."
        for row in table.filled_rows(faults):
            if row.text and row.text.strip():
                texts.append(row.text)
            else:
                faults.add(table.where(row.number), no_text)
    faults.report()
    return texts


def _format_of_content(file: Input, options: ReadOptions) -> str:
    """Tell a pipe's format from its content. A file must have a known suffix, except that fastText's have none."""
    if not file.pipe:
        if migrating.is_fasttext(file.first_bytes(1 << 16).decode(errors="replace").splitlines()):
            return "fasttext"
        raise UserError(
            f"Cannot tell the format of {file.name} from its suffix. Name it with --format (txt is one text per "
            f"line), or save the file as one of: {', '.join(SUFFIXES)}."
        )
    start = file.first_bytes(4)
    binary = next((name for name, format in FORMATS.items() if format.signature == start), None)
    return binary or ("json" if json_files.starts_as_json(file, options.text_column) else "txt")
