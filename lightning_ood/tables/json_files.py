"""JSON and JSON Lines, told apart by their content."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from lightning_ood.errors import UserError
from lightning_ood.tables.decoding import TextFile
from lightning_ood.tables.table import Contents, ReadOptions, Record, Records, repeats, same_name

COLUMN_ROWS = 1000
"""How many objects are searched for column names, since each may leave keys out."""
_SHAPES = "The file must hold one list of objects or strings, or one object a line."


class _Repeated(dict[str, Any]):
    """An object that had a key twice. The parser does not know the row, so the refusal comes later."""

    pairs: list[tuple[str, Any]]


class _BrokenError(Exception):
    def __init__(self, cause: str, line: int = 1) -> None:
        super().__init__(f"broken JSON ({cause}). Mend it there. {_SHAPES}")
        self.line = line


def read(file: TextFile, options: ReadOptions, lenient: bool) -> Contents:
    start = list(islice(filter(str.strip, file.ahead()), 3))
    if _is_list(start):
        try:
            listed = _parse("".join(file))
        except _BrokenError as error:
            raise UserError(f"{file.name}, line {error.line}: {error}") from None
        unit, first, records = "row", _listed(listed, options), _listed(listed, options)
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
    start = "".join(lines).lstrip()
    if opening := re.match(r"\[\s*", start):
        item, rest = _leading(start[opening.end() :])
        if (isinstance(item, dict | str) and rest.startswith((",", "]"))) or rest.rstrip() == "]":
            return True
    items = [_whole(line) for line in lines]
    if items and all(isinstance(item, str) for item in items):
        return not same_name(items[0], text_column)
    if start.startswith("{\n") and isinstance(_leading(start)[0], dict):
        return True
    objects = [isinstance(item, dict) for item in items]
    return any(objects[:1]) or 2 * sum(objects) > len(objects)


def _is_list(start: list[str]) -> bool:
    """Whether the first lines open one list, and are not a stray line above JSON Lines."""
    if not start or not start[0].lstrip().startswith("["):
        return False
    first, *others = start
    return first.strip() == "[" or not others or not all(isinstance(_whole(line), dict) for line in others)


def _listed(items: list[Any], options: ReadOptions) -> Records:
    return (_record(number, item, options) for number, item in enumerate(items, 1))


def _lines(lines: Iterable[str], options: ReadOptions) -> Records:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                record = _record(number, _parse(line), options)
            except _BrokenError as error:
                record = Record(number, line.rstrip("\n"), str(error))
            yield record


def _record(number: int, item: Any, options: ReadOptions) -> Record:
    if isinstance(item, _Repeated):
        key = repeats(key for key, _ in item.pairs)[0]
        return Record(number, dict(_numbered(item)), f"the key {key!r} occurs twice. Keep one of them.")
    if isinstance(item, dict):
        return Record(number, item)
    if isinstance(item, str) or item is None:
        return Record(number, {options.text_column: item})
    return Record(number, json.dumps(item, ensure_ascii=False), f"neither an object nor a string. {_SHAPES}")


def _numbered(item: _Repeated) -> Iterator[tuple[str, Any]]:
    """Every value of the object, a repeated key's second one under `key (2)`."""
    seen = Counter[str]()
    for key, value in item.pairs:
        seen[key] += 1
        yield (key if seen[key] == 1 else f"{key} ({seen[key]})"), value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        values = _Repeated(values)
        values.pairs = pairs
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _parse(text: str) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        raise _BrokenError(f"{error.msg}: column {error.colno}", error.lineno) from None
    except (ValueError, RecursionError):
        raise _BrokenError("a number is too long or the nesting too deep") from None


def _leading(text: str) -> tuple[Any, str]:
    """The value that a text starts with, if any, and what follows it."""
    try:
        item, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None, text
    return item, text[end:].lstrip()


def _whole(line: str) -> Any:
    item, rest = _leading(line.strip())
    return None if rest else item
