"""Bytes to lines of text."""

import io
import logging
import re
from collections.abc import Iterator

import charset_normalizer

from lightning_ood.errors import UserError
from lightning_ood.tables.sources import ByteSource, Pipe

SAMPLE_BYTES = 1 << 20
HEAD_CHARACTERS = 1 << 20
"""How far ahead one can look in a pipe."""
MAX_PIPED_LINE = 1 << 26
_LAST_UTF16_BREAK = re.compile(rb".*(?:[\r\n]\0|\0[\r\n])", re.DOTALL)
_REMEDY = "Name its encoding with --encoding (such as cp1252, cp1251, shift_jis or utf-16-le), or save it as UTF-8."

log = logging.getLogger(__name__)


class TextFile:
    """The lines of a file or pipe. Every kind of line break is read as a line feed."""

    def __init__(self, source: ByteSource, encoding: str | None) -> None:
        self.name = source.name
        self.piped = isinstance(source, Pipe)
        self._source = source
        self.encoding = encoding or self._choose_encoding()
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"Cannot read {self.name}: there is no encoding {encoding!r}. {_REMEDY}") from None

    def __iter__(self) -> Iterator[str]:
        """All lines. This uses a pipe up."""
        return self._lines(last=True)

    def ahead(self) -> Iterator[str]:
        """The lines that can be looked at any number of times before they are iterated: of a pipe, only the first."""
        size = 0
        for line in self._lines(last=False):
            yield line
            size += len(line)
            if self.piped and size >= HEAD_CHARACTERS:
                return

    def is_cut(self) -> bool:
        """Whether there may be lines that `ahead` does not show."""
        return self.piped and sum(map(len, self.ahead())) >= HEAD_CHARACTERS

    def _lines(self, last: bool) -> Iterator[str]:
        done, limit = 0, MAX_PIPED_LINE if self.piped else -1
        with io.TextIOWrapper(self._source.open(last), self.encoding) as stream:
            try:
                while line := stream.readline(limit):
                    done += 1
                    if len(line) == limit:
                        raise self._endless(done)
                    # Binary data and unmarked UTF-16 often decode without error, but are full of NULs.
                    if done == 1 and line.count("\0") > 1:
                        raise UserError(f"{self.name} is damaged, or is not {self.encoding} text. {_REMEDY}")
                    if done == 1 and re.fullmatch(r"\ufeff?```\w*\s*", line):
                        raise UserError(f"{self.name}, line 1: a Markdown fence (```). Delete it and the closing one.")
                    # Joining files leaves byte-order marks on later lines too.
                    if line := line.removeprefix("\ufeff"):
                        yield line
            except UnicodeError as error:
                # The stream decodes a block ahead of the lines that it has handed out.
                ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
                raise UserError(f"{self.name}, line {done + ahead + 1}: not {self.encoding} text. {_REMEDY}") from None

    def _choose_encoding(self) -> str:
        matches = charset_normalizer.from_bytes(self._sample(), cp_isolation=["utf_8", "utf_16", "cp1252"])
        # Bytes are not valid UTF-8 by accident, but among symbols `Ã©` can get a better mark than `é`.
        match = min(matches, key=lambda each: each.encoding == "cp1252", default=None)
        if match is None:
            raise UserError(f"{self.name} is damaged, or is not UTF-8, UTF-16 or Windows-1252 text. {_REMEDY}")
        if match.encoding == "cp1252":
            # Nearly any bytes decode as Windows-1252, so strict decoding cannot catch a wrong choice.
            log.warning("%s is read as Windows-1252. If that is wrong, name its encoding with --encoding.", self.name)
        return match.encoding

    def _sample(self) -> bytes:
        """The file's start, cut at a line break: UTF-8 that is cut inside a character passes for Windows-1252."""
        with self._source.open() as stream:
            start = stream.read(SAMPLE_BYTES)
            while stream.peek(1):
                if wide := _LAST_UTF16_BREAK.match(start):
                    return start[: wide.end() // 2 * 2]
                end = max(start.rfind(b"\n"), start.rfind(b"\r"))
                if end >= 0:
                    return start[: end + 1]
                if self.piped and len(start) >= MAX_PIPED_LINE:
                    raise self._endless(1)
                start += stream.read(len(start))
        return start

    def _endless(self, number: int) -> UserError:
        return UserError(
            f"{self.name}, line {number}: too long for a pipe ({MAX_PIPED_LINE:,} characters at most). "
            "Send one text a line, or save it as a file and name that."
        )
