"""Bytes to lines of text."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from lightning_ood.errors import UserError

SAMPLE_BYTES = 1 << 20
_LAST_UTF16_BREAK = re.compile(rb".*(?:[\r\n]\0|\0[\r\n])", re.DOTALL)
_REMEDY = "Name its encoding with --encoding (such as cp1252, cp1251, shift_jis or utf-16-le), or save it as UTF-8."

log = logging.getLogger(__name__)


class TextFile:
    """A file whose lines can be iterated many times. Every kind of line break is read as a line feed."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.encoding = encoding or _choose_encoding(path)
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"Cannot read {path}: there is no encoding {encoding!r}. {_REMEDY}") from None

    def __iter__(self) -> Iterator[str]:
        done = 0
        with self.path.open(encoding=self.encoding) as stream:
            try:
                for done, line in enumerate(stream, 1):
                    # Binary data and unmarked UTF-16 often decode without error, but are full of NULs.
                    if done == 1 and line.count("\0") > 1:
                        raise UserError(f"{self.path} is damaged, or is not {self.encoding} text. {_REMEDY}")
                    if done == 1 and re.fullmatch(r"\ufeff?```\w*\s*", line):
                        raise UserError(f"{self.path}, line 1: a Markdown fence (```). Delete it and the closing one.")
                    # Joining files leaves byte-order marks on later lines too.
                    yield line.removeprefix("\ufeff")
            except UnicodeError as error:
                # The stream decodes a block ahead of the lines that it has handed out.
                ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
                raise UserError(f"{self.path}, line {done + ahead + 1}: not {self.encoding} text. {_REMEDY}") from None


def _choose_encoding(path: Path) -> str:
    match = charset_normalizer.from_bytes(_sample(path), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise UserError(f"{path} is damaged, or is not UTF-8, UTF-16 or Windows-1252 text. {_REMEDY}")
    if match.encoding == "cp1252":
        # Nearly any bytes decode as Windows-1252, so strict decoding cannot catch a wrong choice.
        log.warning("%s is read as Windows-1252. If that is wrong, name its encoding with --encoding.", path)
    return match.encoding


def _sample(path: Path) -> bytes:
    """The file's start, cut at a line break: UTF-8 that is cut inside a character passes for Windows-1252."""
    with path.open("rb") as stream:
        start = stream.read(SAMPLE_BYTES)
        while more := stream.read(len(start)):
            if wide := _LAST_UTF16_BREAK.match(start):
                return start[: wide.end() // 2 * 2]
            end = max(start.rfind(b"\n"), start.rfind(b"\r"))
            if end >= 0:
                return start[: end + 1]
            start += more
    return start
