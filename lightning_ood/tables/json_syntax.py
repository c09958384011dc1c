"""Parsing JSON a value at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

_SPACE = re.compile(r"\s*")


class Repeated(dict[str, Any]):
    """An object that had a key twice. The parser does not know the row, so the refusal comes later."""

    pairs: list[tuple[str, Any]]


class BrokenError(Exception):
    """`early` is true if nothing is wrong but that the text ends too soon."""

    def __init__(self, cause: str, line: int = 1, early: bool = False) -> None:
        super().__init__(f"broken JSON ({cause})")
        self.line, self.early = line, early


class Scanner:
    """Reads values from lines, and holds little more of them than the value that it is at."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._text, self._at, self._above = "", 0, 0

    def whole(self) -> Any:
        """The only value."""
        value = self.value()
        self._end()
        return value

    def items(self) -> Iterator[Any]:
        """The items of the only value, which is a list."""
        self._take("[")
        if self._peek() != "]":
            yield self.value()
            while self._peek() == ",":
                self._take(",")
                yield self.value()
        self._take("]", "',' or ']'")
        self._end()

    def value(self) -> Any:
        self._peek()
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                # No token spans lines, so further lines can mend only an error at the very end.
                if error.pos < len(self._text) or not self._read():
                    raise self._broken(error.msg, error.pos) from None
            except (ValueError, RecursionError):
                raise self._broken("a number is too long or the nesting too deep", self._at) from None

    def _peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._at = space.end() if (space := _SPACE.match(self._text, self._at)) else self._at
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str, expected: str = "") -> None:
        if self._peek() != mark:
            raise self._broken(f"Expecting {expected or repr(mark)}", self._at)
        self._at += 1

    def _end(self) -> None:
        if self._peek():
            raise self._broken("Extra data", self._at)

    def _read(self) -> bool:
        """Drop the finished lines and at least double the rest, so that a long value is parsed only a few times."""
        start = self._text.rfind("\n", 0, self._at) + 1
        more, wanted = [], len(self._text) - start
        for line in self._lines:
            more.append(line)
            if (wanted := wanted - len(line)) <= 0:
                break
        if more:
            self._above += self._text.count("\n", 0, start)
            self._text, self._at = self._text[start:] + "".join(more), self._at - start
        return bool(more)

    def _broken(self, cause: str, at: int) -> BrokenError:
        place = json.JSONDecodeError(cause, self._text, min(at, len(self._text.rstrip())))
        return BrokenError(f"{cause}: column {place.colno}", self._above + place.lineno, early=at == len(self._text))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        values = Repeated(values)
        values.pairs = pairs
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
