"""Where bytes come from: a file, which can be read many times, or a pipe, of which only the start can."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning_ood.errors import UserError
from lightning_ood.tables.table import no_texts


class File:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path
        self.suffix = path.suffix.lower()
        self.stat = path.stat()

    def open(self, last: bool = False) -> io.BufferedReader:
        return self.path.open("rb")


class Pipe:
    """Keeps what is read from it, so that it can be opened again, until it is opened for the `last` time."""

    def __init__(self, name: str, stream: Any, suffix: str = "") -> None:
        self.name = name
        self.suffix = suffix
        self.stat: os.stat_result | None = None
        with suppress(io.UnsupportedOperation):
            self.stat = os.fstat(stream.fileno())
        self._stream = stream
        self._head = bytearray()
        self._ended = False

    def open(self, last: bool = False) -> io.BufferedReader:
        return io.BufferedReader(_Replay(self, keep=not last))

    def read(self, start: int, size: int, keep: bool) -> bytes | bytearray:
        if start < len(self._head) or self._ended:
            return self._head[start : start + size]
        data = self._stream.read1(size)
        self._ended = not data  # A terminal would wait for more after its end of input.
        if keep:
            self._head += data
        return data


class _Replay(io.RawIOBase):
    def __init__(self, pipe: Pipe, keep: bool) -> None:
        self._pipe, self._keep, self._done = pipe, keep, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._pipe.read(self._done, len(buffer), self._keep)
        buffer[: len(data)] = data
        self._done += len(data)
        return len(data)


ByteSource = File | Pipe


@contextmanager
def opened(name: str | os.PathLike[str]) -> Iterator[ByteSource]:
    """The file or pipe of that name, which must hold something. `-` is standard input."""
    path = expanded(name)
    with ExitStack() as stack:
        source: ByteSource
        try:
            if os.fspath(name) in ("-", "/dev/stdin"):
                source = Pipe("standard input", sys.stdin.buffer if sys.stdin else io.BytesIO())
            elif not path.exists():
                raise UserError(f"There is no file {path}. Check the path; a relative one starts from {Path.cwd()}.")
            elif path.is_dir():
                raise UserError(f"{path} is a folder. Name a file in it.")
            elif path.is_file():
                source = File(path)
            else:
                source = Pipe(str(path), stack.enter_context(path.open("rb")), path.suffix.lower())
            with source.open() as stream:
                if not stream.read(1):
                    raise no_texts(source.name)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check its path and permissions.") from None
        yield source


def expanded(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on a name like `~$book.xlsx`)


def seekable(source: ByteSource, kind: str) -> Path:
    """The path of a file whose format has its index at the end."""
    if isinstance(source, Pipe):
        raise UserError(
            f"Cannot read {kind} from a pipe ({source.name}). Save it as a file and name that, "
            "or send CSV or JSON Lines."
        )
    return source.path
