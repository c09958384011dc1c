"""From a path to a table or a list of texts."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from lightning_ood.errors import UserError, unknown
from lightning_ood.tables import delimited, json_files, parquet, sources, workbook
from lightning_ood.tables.decoding import TextFile
from lightning_ood.tables.sources import ByteSource, File
from lightning_ood.tables.table import Contents, ReadOptions, Table, is_blank, no_texts

_TEXT_READERS: dict[str, Callable[[TextFile, ReadOptions, bool], Contents]] = {
    "csv": delimited.read,
    "tsv": delimited.read,
    "txt": delimited.read,
    "json": json_files.read,
    "jsonl": json_files.read,
}
_BINARY_READERS: dict[str, Callable[[ByteSource, ReadOptions], Contents]] = {
    "parquet": parquet.read,
    "xlsx": workbook.read,
}
_SIGNATURES = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx"}
_DEFAULTS = ReadOptions()

FORMATS = (*_TEXT_READERS, *_BINARY_READERS)
SUFFIXES = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl"}


@contextmanager
def open_table(
    path: str | os.PathLike[str], options: ReadOptions = _DEFAULTS, lenient: bool = False
) -> Iterator[Table]:
    """Stream the rows of a file or pipe; `-` is standard input.

    A fault in a row raises `UserError`, at the latest when iteration reaches it. If `lenient`, it becomes the row's
    `fault` instead, provided that the later rows can still be told apart, and a blank line among plain lines is a row.
    """
    if options.format is not None:
        named = SUFFIXES.get("." + options.format.lower().removeprefix("."))
        if named is None:
            raise unknown("format", options.format, FORMATS)
        options = replace(options, format=named)
    with sources.opened(path) as source:
        contents = _read(source, options, lenient)
        with closing(Table(contents, options.text_column, lenient, source.stat)) as table:
            yield table


def read_texts(path: str | os.PathLike[str], options: ReadOptions = _DEFAULTS) -> list[str]:
    """All texts of a file, in order. Blank rows are skipped; a row that lacks only its text is an error."""
    texts = []
    with open_table(path, options) as table:
        for row in table:
            if row.text and row.text.strip():
                texts.append(row.text)
            elif not all(map(is_blank, row.values.values())):
                raise UserError(
                    f"{table.where(row.number)}: the row has no text in {table.text_column!r}. "
                    "Fill it in or delete the row."
                )
    if not texts:
        raise no_texts(table.source)
    return texts


def _read(source: ByteSource, options: ReadOptions, lenient: bool) -> Contents:
    name = options.format or SUFFIXES.get(source.suffix)
    if name is None:
        if isinstance(source, File):
            raise UserError(
                f"Cannot tell the format of {source.name} from its suffix. Name it with --format (txt is one text a "
                f"line), or save the file as one of: {', '.join(SUFFIXES)}."
            )
        with source.open() as stream:
            name = _SIGNATURES.get(stream.read(4))
    if name in _BINARY_READERS:
        return _BINARY_READERS[name](source, options)
    file = TextFile(source, options.encoding)
    name = name or ("json" if json_files.starts_as_json(file, options.text_column) else "txt")
    return _TEXT_READERS[name](file, replace(options, format=name), lenient)
