"""Values of any type in the forms that files can hold."""

import base64
import datetime
import json
import math
import re
from contextlib import suppress
from typing import Any

CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
"""The characters that XML, and so a workbook, cannot hold."""
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


def json_text(value: Any) -> str:
    """Strict JSON on one line.

    >>> json_text({"où": [float("nan"), datetime.date(2024, 3, 1)]})
    '{"où": [null, "2024-03-01"]}'
    """
    try:
        text = _STRICT.encode(value)
    except ValueError:
        text = _STRICT.encode(json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None))
    # JSON allows these unescaped, but many programs split lines at them.
    return encodable(_LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def scalar(value: Any) -> str | int | float | bool | None:
    """A value for one cell. Lists and objects become JSON."""
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, list | tuple | dict):
        return json_text(value)
    return value if value is None or isinstance(value, int) else scalar(_plain(value))


def text(value: Any) -> str | None:
    cell = scalar(value)
    if cell is None:
        return None
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def encodable(text: str) -> str:
    """Half of a surrogate pair, which JSON input can hold and UTF-8 cannot, is written as its JSON escape."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        with suppress(UnicodeError):
            if not CONTROL.search(decoded := value.decode()):
                return decoded
        return "base64:" + base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


_STRICT = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain)
