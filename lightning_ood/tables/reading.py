"""From a path to a table or a list of texts."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.tables import delimited, json_files, parquet, workbook
from lightning_ood.tables.table import ReadOptions, Table, is_blank, no_texts

READERS: dict[str, Callable[[Path, ReadOptions], Table]] = {
    ".csv": delimited.read,
    ".tsv": delimited.read,
    ".txt": delimited.read,
    ".json": json_files.read,
    ".jsonl": json_files.read,
    ".ndjson": json_files.read,
    ".parquet": parquet.read,
    ".xlsx": workbook.read,
}
_DEFAULTS = ReadOptions()


@contextmanager
def open_table(path: str | os.PathLike[str], options: ReadOptions = _DEFAULTS) -> Iterator[Table]:
    """Stream a file's rows. A fault in a row raises `UserError`, at the latest when iteration reaches it."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name like `~$book.xlsx`)
    _check(file)
    with closing(READERS[file.suffix.lower()](file, options)) as table:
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


def _check(path: Path) -> None:
    suffixes = ", ".join(READERS)
    try:
        if not path.exists():
            raise UserError(f"There is no file {path}. Check the path; a relative one starts from {Path.cwd()}.")
        if not path.is_file():
            raise UserError(
                f"{path} is {'a folder' if path.is_dir() else 'a pipe or device'}. Name a file: {suffixes}."
            )
        if path.suffix.lower() not in READERS:
            raise UserError(f"Cannot tell the format of {path} from its suffix. Save it as one of: {suffixes}.")
        with path.open("rb") as stream:
            if not stream.read(1):
                raise no_texts(str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its path and permissions.") from None
