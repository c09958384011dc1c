"""JSON and JSON Lines, told apart by their content."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from lightning_ood.errors import UserError
from lightning_ood.tables.decoding import TextFile
from lightning_ood.tables.json_syntax import BrokenError, Repeated, Scanner
from lightning_ood.tables.table import Contents, RawRow, RawRows, ReadOptions, repeats, same_name

COLUMN_ROWS = 1000
"""How many objects are searched for column names, since each may leave keys out."""
_SHAPES = "The file must hold one list of objects or strings, or one object a line."


def read(file: TextFile, options: ReadOptions, lenient: bool) -> Contents:
    start = list(islice(filter(str.strip, file.ahead()), 3))
    if _is_list(start):
        unit, first, records = "row", _listed(file, options, ahead=True), _listed(file, options)
    elif start and start[0].strip() == "{":
        raise UserError(f"{file.name}, line 1: an object that runs over several lines. {_SHAPES}")
    else:
        unit, first, records = "line", _lines(file.ahead(), options), _lines(file, options)
    columns: dict[str, None] = {}
    for number, values, fault in islice(first, COLUMN_ROWS):
        if fault and not lenient:
            raise UserError(f"{file.name}, {unit} {number}: {fault}")
        if isinstance(values, dict):
            columns |= dict.fromkeys(values)
    first.close()
    return Contents(file.name, unit, list(columns) or [options.text_column] * lenient, records)


def starts_as_json(file: TextFile, text_column: str) -> bool:
    """Tell JSON from lines that only begin like it: `[INFO] ready`, `"Hi" she said`, or a quoted CSV header."""
    lines = list(islice(filter(str.strip, file.ahead()), COLUMN_ROWS))
    with suppress(BrokenError):
        if isinstance(next(Scanner(file.ahead()).items(), ""), dict | str):
            return True
    with suppress(BrokenError):
        if lines and lines[0].strip() == "{" and Scanner(file.ahead()).value():
            return True
    items = [_whole(line) for line in lines]
    if items and all(isinstance(item, str) for item in items):
        return not same_name(items[0], text_column)
    objects = [isinstance(item, dict) for item in items]
    return any(objects[:1]) or 2 * sum(objects) > len(objects)


def _is_list(start: list[str]) -> bool:
    """Whether the first lines open one list, and are not a stray line above JSON Lines."""
    if not start or not start[0].lstrip().startswith("["):
        return False
    first, *others = start
    return first.strip() == "[" or not others or not all(isinstance(_whole(line), dict) for line in others)


def _listed(file: TextFile, options: ReadOptions, ahead: bool = False) -> RawRows:
    try:
        for number, item in enumerate(Scanner(file.ahead() if ahead else file).items(), 1):
            yield _record(number, item, options)
    except BrokenError as error:
        if not (ahead and error.early and file.is_cut()):
            raise UserError(f"{file.name}, line {error.line}: {error}. Mend it there. {_SHAPES}") from None


def _lines(lines: Iterable[str], options: ReadOptions) -> RawRows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                record = _record(number, Scanner([line.rstrip()]).whole(), options)
            except BrokenError as error:
                record = RawRow(number, line.rstrip("\n"), f"{error}. Mend it there. {_SHAPES}")
            yield record


def _record(number: int, item: Any, options: ReadOptions) -> RawRow:
    if isinstance(item, Repeated):
        key = repeats(key for key, _ in item.pairs)[0]
        return RawRow(number, dict(_numbered(item)), f"the key {key!r} occurs twice. Keep one of them.")
    if isinstance(item, dict):
        return RawRow(number, item)
    if isinstance(item, str) or item is None:
        return RawRow(number, {options.text_column: item})
    return RawRow(number, json.dumps(item, ensure_ascii=False), f"neither an object nor a string. {_SHAPES}")


def _numbered(item: Repeated) -> Iterator[tuple[str, Any]]:
    """Every value of the object, a repeated key's second one under `key (2)`."""
    seen = Counter[str]()
    for key, value in item.pairs:
        seen[key] += 1
        yield (key if seen[key] == 1 else f"{key} ({seen[key]})"), value


def _whole(line: str) -> Any:
    with suppress(BrokenError):
        return Scanner([line]).whole()
    return None
