"""The bytes and lines of a file or pipe. A file can be read many times, but only the first lines of a pipe can."""

import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from charset_normalizer import from_bytes

from lightning_ood.errors import UserError
from lightning_ood.tables.table import no_texts

SAMPLE_BYTES = 1 << 20  # The encoding is chosen from this much.
HEAD_CHARACTERS = 1 << 20  # How far ahead one can look in a pipe.
MAX_PIPED_LINE = 1 << 26  # In characters. It also bounds a pipe that is read whole.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # In order of preference: bytes are not valid UTF-8 by accident.
_REMEDY = "Name its encoding with --encoding (such as cp1252, cp1251, shift_jis or utf-16-le), or save it as UTF-8."
_LEFT_BY_WINDOWS = {"desktop.ini", "thumbs.db"}

log = logging.getLogger(__name__)


class _Pipe(io.BufferedReader):
    """A buffer in which `peek` shows the sample of a stream. The stream stays open, as it may be standard input."""

    def __init__(self, stream: Any) -> None:
        # A terminal reports its end of input only once, so `peek` must not use that up.
        super().__init__(io.BytesIO(stream.read()) if stream.isatty() else stream, SAMPLE_BYTES)

    def close(self) -> None:
        pass


@dataclass
class Input:
    """A file at `path`, or an open `pipe`."""

    name: str
    path: Path
    given_encoding: str | None
    pipe: _Pipe | None = None

    def first_bytes(self, count: int) -> bytes:
        """Return up to `SAMPLE_BYTES` from the start. For a pipe, call this before any line is read."""
        if self.pipe:
            return self.pipe.peek()[:count]
        with self.path.open("rb") as stream:
            return stream.read(count)

    def stat(self) -> os.stat_result | None:
        with suppress(io.UnsupportedOperation):
            return os.fstat(self.pipe.fileno()) if self.pipe else self.path.stat()
        return None

    def require_file(self, kind: str) -> Path:
        """Return the path, or raise for a pipe. This is for formats that have their index at the end."""
        if self.pipe:
            remedy = "Save it as a file and name that, or send CSV or JSON Lines."
            raise UserError(f"Cannot read {kind} from a pipe ({self.name}). {remedy}")
        return self.path

    @cached_property
    def encoding(self) -> str:
        if self.given_encoding:
            return self.given_encoding
        sample = self.first_bytes(SAMPLE_BYTES)
        # A full sample may end up to three bytes into a character.
        samples = [sample[: len(sample) - cut] for cut in range(4 if len(sample) == SAMPLE_BYTES else 1)]
        found = {match.encoding for each in samples for match in from_bytes(each, cp_isolation=_ENCODINGS)}
        if not found:
            raise UserError(f"{self.name} is damaged, or is not UTF-8, UTF-16 or Windows-1252 text. {_REMEDY}")
        if found == {"cp1252"}:  # Nearly any bytes decode as this, so decoding cannot catch a wrong choice.
            log.warning("%s is read as Windows-1252. If that is wrong, name its encoding with --encoding.", self.name)
        return min(found, key=_ENCODINGS.index)

    def preview(self) -> Iterator[str]:
        """Yield lines without using them up: all of a file's, or the first of a pipe's."""
        return iter(self._head) if self.pipe else self._decoded()

    def preview_is_partial(self) -> bool:
        return bool(self.pipe) and sum(map(len, self._head)) >= HEAD_CHARACTERS

    def lines(self) -> Iterator[str]:
        """Yield all lines, with every kind of line break as a line feed. This uses a pipe up."""
        return chain(self._head, self._unread) if self.pipe else self._decoded()

    def text(self) -> str:
        """Return all lines as one string, for a format that is parsed whole. This uses a pipe up."""
        if not self.pipe:
            return "".join(self.lines())
        text = "".join(_up_to(MAX_PIPED_LINE, self.lines()))
        if len(text) >= MAX_PIPED_LINE:
            raise UserError(
                f"{self.name} must be read whole, and is too long for a pipe ({MAX_PIPED_LINE:,} characters at most). "
                "Send CSV or JSON Lines, or save it as a file and name that."
            )
        return text

    @cached_property
    def _head(self) -> list[str]:
        return list(_up_to(HEAD_CHARACTERS, self._unread))

    @cached_property
    def _unread(self) -> Iterator[str]:
        return self._decoded()

    def _decoded(self) -> Iterator[str]:
        number, limit, encoding = 0, MAX_PIPED_LINE if self.pipe else -1, self.encoding
        try:
            with self.pipe or self.path.open("rb") as data, io.TextIOWrapper(data, encoding) as stream:
                while line := stream.readline(limit):
                    number += 1
                    if len(line) == limit:
                        raise UserError(
                            f"{self.name}, line {number}: too long for a pipe ({limit:,} characters at most). "
                            "Send one text per line, or save it as a file and name that."
                        )
                    # Binary data and unmarked UTF-16 often decode without error, but are full of NULs.
                    if number == 1 and line.count("\0") > 1:
                        raise UserError(f"{self.name} is damaged, or is not {encoding} text. {_REMEDY}")
                    if number == 1 and re.fullmatch(r"\ufeff?```\w*\s*", line):
                        raise UserError(f"{self.name}, line 1: a Markdown fence (```). Delete it and the closing one.")
                    if line := line.removeprefix("\ufeff"):  # Joining files leaves byte-order marks on later lines too.
                        yield line
        except LookupError:
            raise UserError(f"Cannot read {self.name}: there is no encoding {encoding!r}. {_REMEDY}") from None
        except UnicodeError as error:
            # The stream decodes a block ahead of the lines that it has handed out.
            ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            raise UserError(f"{self.name}, line {number + ahead + 1}: not {encoding} text. {_REMEDY}") from None


def _up_to(characters: int, lines: Iterator[str]) -> Iterator[str]:
    """Yield lines until they hold that many characters."""
    for line in lines:
        yield line
        characters -= len(line)
        if characters <= 0:
            return


@contextmanager
def open_input(name: str | os.PathLike[str], encoding: str | None) -> Iterator[Input]:
    """Open the file or pipe of that name, which must not be empty. `-` is standard input."""
    path = expanded(name)
    with ExitStack() as stack:
        try:
            if os.fspath(name) in ("-", "/dev/stdin"):
                file = Input("standard input", path, encoding, _Pipe(sys.stdin.buffer if sys.stdin else io.BytesIO()))
            elif not path.exists():
                raise no_such_file(path)
            elif path.is_dir():
                raise UserError(
                    f"{path} is a folder. Name a file in it, Rasa's `data` folder, or one with a folder of text files "
                    "for each class."
                )
            else:
                pipe = None if path.is_file() else _Pipe(stack.enter_context(path.open("rb")))
                file = Input(str(path), path, encoding, pipe)
            if not file.first_bytes(1):
                raise no_texts(file.name)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check its path and permissions.") from None
        yield file


def files_below(folder: Path) -> list[Path]:
    """Return the files at any depth, in order and through links, without hidden ones and what file managers leave."""

    def refuse(error: OSError) -> NoReturn:
        raise cannot_read(error)

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        above = Path(parent).resolve()  # A link to a folder above would never end.
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and not above.is_relative_to(Path(parent, name).resolve())
        ]
        kept = (name for name in names if not name.startswith(".") and name.lower() not in _LEFT_BY_WINDOWS)
        files += [Path(parent, name) for name in kept]
    return sorted(files)


def no_such_file(path: Path) -> UserError:
    return UserError(f"There is no file {path}. Check the path; a relative one starts from {Path.cwd()}.")


def cannot_read(error: OSError) -> UserError:
    return UserError(f"Cannot read {error.filename}: {error.strerror}. Check its path and permissions.")


def expanded(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on a name like `~$book.xlsx`)
