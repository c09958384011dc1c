"""What counts as a text, and when two texts are copies."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lightning_ood.errors import UserError

Pair = tuple[str, str]

MAX_CHARACTERS = 10_000_000
_REMEMBERED = 500_000
_MARKS = re.compile(r"((?:[^\w\s]|[\uff9e\uff9f]){64})")  # Those two letters become combining marks too.

# Why a value cannot be scored: a verdict's `reason`, and the same in words.
FAULTS = {
    "empty": "the text is empty",
    "not_text": "the text is not a string of valid Unicode",
    "too_long": f"the text has over {MAX_CHARACTERS:,} characters",
}


def is_missing(value: object) -> bool:
    """Return whether `value` is a blank string, None, NaN, or pandas' NA or NaT."""
    if isinstance(value, str):
        return not value or value.isspace()
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def fault_of(text: object) -> str | None:
    """Return why a value cannot be scored, as a key of `FAULTS`, or None if it can.

    >>> [fault_of(text) for text in ["hi", " ", None, 7]]
    [None, 'empty', 'empty', 'not_text']
    """
    if is_missing(text):
        return "empty"
    if not isinstance(text, str):
        return "not_text"
    if len(text) > MAX_CHARACTERS:
        return "too_long"
    try:
        text.encode()
    except UnicodeError:  # Half of a surrogate pair.
        return "not_text"
    return None


def is_frame(values: Any) -> bool:
    """Return whether `values` is a table of pandas, polars, Arrow, `datasets` or the like."""
    return any(hasattr(type(values), name) for name in ("columns", "column_names", "schema"))


def as_column(values: Any, name: str) -> Iterable[Any]:
    """Return `values` for iterating. Refuse a string, mapping or table, which would give characters or names."""
    if isinstance(values, str | bytes):
        raise UserError(f"`{name}` takes a list with a value for each row, not one string. Write [{values[:20]!r}].")
    if is_frame(values):
        raise UserError(f'`{name}` takes a list or one column, not a whole {type(values).__name__}: frame["NAME"].')
    if isinstance(values, Mapping) or getattr(values, "ndim", 1) != 1 or not isinstance(values, Iterable):
        raise UserError(f"`{name}` takes a list or one column, with a value for each row, not {type(values).__name__}.")
    return values.to_pylist() if hasattr(values, "to_pylist") else values


def copy_key(text: str) -> int:
    """Return a 64-bit hash that ignores letter case, spacing and Unicode form. Stored guards depend on it.

    >>> copy_key("Café  open?") == copy_key(" cafe\\u0301 OPEN?") != copy_key("Cafe open?")
    True
    """
    # Normalising takes quadratic time in a run of combining marks, so a long run goes piece by piece.
    normal = text if text.isascii() else "".join(unicodedata.normalize("NFKC", piece) for piece in _MARKS.split(text))
    plain = " ".join(normal.casefold().split())
    return int.from_bytes(hashlib.blake2b(plain.encode(errors="replace"), digest_size=8).digest(), signed=True)


def pair_key(pair: Pair) -> tuple[int, ...]:
    """Return a key that is equal for copies of a sentence pair, in either order."""
    return tuple(sorted(map(copy_key, pair)))


def rows_not_seen(texts: Iterable[str], seen: set[int]) -> list[int]:
    """Return the position of the first copy of each text whose key is not in `seen`, and add those keys to it."""
    rows = []
    for row, key in enumerate(map(copy_key, texts)):
        if key not in seen:
            seen.add(key)
            rows.append(row)
    return rows


class WithoutCopies:
    """Iterates over values, skipping and counting the copies of earlier texts.

    To bound memory it remembers only the first texts, among which the frequent ones are likely to be.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = values
        self.copies = 0

    def __iter__(self) -> Iterator[Any]:
        seen: set[int] = set()
        for value in self._values:
            key = None if fault_of(value) else copy_key(value)
            if key in seen:
                self.copies += 1
                continue
            if key is not None and len(seen) < _REMEMBERED:
                seen.add(key)
            yield value
