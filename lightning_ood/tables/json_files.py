"""JSON lists and JSON Lines, told apart by their content."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_ood.errors import UserError
from lightning_ood.tables.decoding import TextFile
from lightning_ood.tables.table import ReadOptions, Records, Table, repeats

COLUMN_ROWS = 1000
"""How many objects are searched for column names, since each may leave keys out."""
_SHAPES = "The file must hold one list of objects or strings, or one object a line."


class _Repeated(dict[str, Any]):
    """An object that had a key twice. The parser does not know the row, so the refusal comes later."""

    key: str


def read(path: Path, options: ReadOptions) -> Table:
    file = TextFile(path, options.encoding)
    is_list = next((line for line in file if line.strip()), "").lstrip().startswith("[")
    listed = _parse(path, "".join(file)) if is_list else []
    unit = "row" if is_list else "line"

    def records() -> Records:
        items: Iterable[tuple[int, Any]] = enumerate(listed, 1)
        if not is_list:
            items = ((number, _parse(path, line, number)) for number, line in enumerate(file, 1) if line.strip())
        for number, item in items:
            if isinstance(item, _Repeated):
                raise UserError(f"{path}, {unit} {number}: the key {item.key!r} occurs twice. Keep one of them.")
            if isinstance(item, str) or item is None:
                item = {options.text_column: item}
            if not isinstance(item, dict):
                raise UserError(f"{path}, {unit} {number}: neither an object nor a string. {_SHAPES}")
            yield number, item

    columns = {key: None for _, values in islice(records(), COLUMN_ROWS) for key in values}
    return Table(str(path), unit, list(columns), records(), options.text_column)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        values = _Repeated(values)
        values.key = repeats(key for key, _ in pairs)[0]
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _parse(path: Path, text: str, line: int = 1) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        line, cause = line + error.lineno - 1, f"{error.msg}: column {error.colno}"
    except (ValueError, RecursionError):
        cause = "a number is too long or the nesting too deep"
    raise UserError(f"{path}, line {line}: broken JSON ({cause}). Mend it there. {_SHAPES}")
