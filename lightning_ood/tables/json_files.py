"""Reads and writes JSON lists and JSON Lines. The content tells the two apart, and a list is read whole."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from lightning_ood.errors import UserError
from lightning_ood.tables.inputs import Input
from lightning_ood.tables.table import ReadOptions, Record, Records, Table, no_text_column, repeats, same_name
from lightning_ood.tables.writer import Writer, json_text

COLUMN_ROWS = 1000  # How many objects are searched for column names, since each may leave keys out.
_SHAPES = (
    "The file must hold one list of objects or strings, or one object per line. "
    'From pandas, write it with to_json(path, orient="records").'
)
_MEND_LINE = "Each line must be one whole object. Correct this line or delete it."
_JSON_OPENING = re.compile(
    r"""
      \[ \s* "            # A list of strings.
    | \[ \s* \{ \s* ["}]  # A list of objects.
    | \[ \s* \] $         # An empty list.
    | \{ \s*\n \s* "      # An indented object.
    """,
    re.VERBOSE,
)


class _RepeatedKeys(dict[str, Any]):
    """An object that has a key twice. Its `pairs` are kept so that the row can be reported."""

    pairs: list[tuple[str, Any]]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        values = _RepeatedKeys(values)
        values.pairs = pairs
    return values


class _Decoder(json.JSONDecoder):
    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        try:
            return super().raw_decode(s, idx)
        except json.JSONDecodeError:
            raise
        except (ValueError, RecursionError):
            raise json.JSONDecodeError("a number is too long or the nesting too deep", s, idx) from None


DECODER = _Decoder(object_pairs_hook=_object)


def broken_json(error: json.JSONDecodeError) -> str:
    return f"broken JSON ({error.msg}: column {error.colno})"


def read(file: Input, options: ReadOptions) -> Table:
    start = list(islice(filter(str.strip, file.preview()), 3))
    if start and start[0].strip() == "{":
        raise UserError(f"{file.name}, line 1: an object that runs over several lines. {_SHAPES}")
    if _is_list(start):
        items = _whole_list(file)
        columns = _columns(_list_records(items, options), f"{file.name}, row", options)
        return Table(file.name, "row", columns, _list_records(items, options), options)
    if len(start) == 1:
        _refuse_whole_table(_value_or_none(start[0]), file.name, options)
    columns = _columns(_line_records(file.preview(), options), f"{file.name}, line", options)
    return Table(file.name, "line", columns, _line_records(file.lines(), options), options)


def _columns(records: Records, place: str, options: ReadOptions) -> list[str]:
    """Return the keys of the first records. `place` comes before a record's number in a message."""
    columns: dict[str, None] = {}
    first_fault = None
    for number, values, fault in islice(records, COLUMN_ROWS):
        first_fault = first_fault or (fault and f"{place} {number}: {fault}")
        if isinstance(values, dict):
            columns |= dict.fromkeys(values)
    if first_fault and not columns and not options.lenient:
        raise UserError(first_fault)
    if options.lenient and not columns:
        return [options.text_column]
    return list(columns)


def _refuse_whole_table(value: Any, source: str, options: ReadOptions) -> None:
    """Refuse a file's only object if it is no row, but a table by columns or by index, as pandas writes by default."""
    cells = value if isinstance(value, dict) else {}
    nested = [key for key, cell in cells.items() if isinstance(cell, list | dict)]
    texts = [key for key in cells if same_name(key, options.text_column)]
    if nested and not texts:
        raise UserError(f"{no_text_column(source, options, list(cells)[:20])} {_SHAPES}")
    if texts and texts[0] in nested:
        raise UserError(f"{source}, line 1: {texts[0]!r} holds a list or an object, not a text. {_SHAPES}")


def starts_as_json(file: Input, text_column: str) -> bool:
    """Tell JSON from lines that only begin like it: `[INFO] ready`, `"Hi" she said`, or a quoted CSV header."""
    lines = list(islice(filter(str.strip, file.preview()), COLUMN_ROWS))
    if _JSON_OPENING.match("".join(lines).strip()):
        return True
    items = [_value_or_none(line) for line in lines]
    if items and all(isinstance(item, str) for item in items):
        return not same_name(items[0], text_column)
    objects = [isinstance(item, dict) for item in items]
    return any(objects[:1]) or 2 * sum(objects) > len(objects)


def _is_list(start: list[str]) -> bool:
    """Return whether the first lines open one list, as opposed to being a stray line above JSON Lines."""
    if not start or not start[0].lstrip().startswith("["):
        return False
    first, *others = start
    return first.strip() == "[" or not others or not all(isinstance(_value_or_none(line), dict) for line in others)


def _value_or_none(line: str) -> Any:
    with suppress(json.JSONDecodeError):
        return DECODER.decode(line.strip())
    return None


def _whole_list(file: Input) -> list[Any]:
    try:
        return DECODER.decode(file.text().rstrip())
    except json.JSONDecodeError as error:
        raise UserError(f"{file.name}, line {error.lineno}: {broken_json(error)}. {_SHAPES}") from None


def _list_records(items: list[Any], options: ReadOptions) -> Records:
    return (_record(number, item, options.text_column) for number, item in enumerate(items, 1))


def _line_records(lines: Iterable[str], options: ReadOptions) -> Records:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield _record(number, DECODER.decode(line.strip()), options.text_column)
            except json.JSONDecodeError as error:
                remedy = _MEND_LINE if line.lstrip().startswith("{") else _SHAPES
                yield number, line.rstrip("\n"), f"{broken_json(error)}. {remedy}"


def _record(number: int, item: Any, text_column: str) -> Record:
    if isinstance(item, _RepeatedKeys):
        values, seen = {}, Counter[str]()
        for key, value in item.pairs:
            seen[key] += 1
            values[key if seen[key] == 1 else f"{key} ({seen[key]})"] = value
        return number, values, f"the key {repeats(seen.elements())[0]!r} occurs twice. Keep one of them."
    if isinstance(item, dict):
        return number, item, None
    if isinstance(item, str) or item is None:
        return number, {text_column: item}, None
    return number, json.dumps(item, ensure_ascii=False), f"neither an object nor a string. {_SHAPES}"


class JsonLinesWriter(Writer):
    def add(self, number: int, values: dict[str, Any]) -> None:
        self.stream.write(f"{json_text(values)}\n".encode())


class JsonListWriter(Writer):
    _started = False

    def add(self, number: int, values: dict[str, Any]) -> None:
        self.stream.write(f"{',' if self._started else '['}\n{json_text(values)}".encode())
        self._started = True

    def finish(self) -> None:
        self.stream.write(b"\n]\n" if self._started else b"[]\n")
