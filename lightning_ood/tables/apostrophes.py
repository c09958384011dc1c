"""The apostrophe that keeps a spreadsheet from running a text as a formula."""

import re

_FORMULA = re.compile(r"[\t\r]|[\s\0\ufeff]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r" *[+-]?(?:\d+(?:[.,]\d+)*\.?|\.\d+)(?:[eE][+-]?\d+)?%? *", re.ASCII)


def inert(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    return f"'{text}" if _is_formula(text) else text


def as_typed(text: str) -> str:
    """Take one apostrophe off a formula. Spreadsheets keep it in the cell, in whatever format they save the file.

    >>> print(*map(as_typed, ["'=1+1", "''=1+1", "'-1.5", "'tis"]))
    =1+1 '=1+1 '-1.5 'tis
    """
    return text[1:] if text.startswith("'") and _is_formula(text.lstrip("'")) else text


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)
