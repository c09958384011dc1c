"""The log of texts and verdicts. It holds only whole lines, so that every command can read it."""

import json
import logging
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path
from typing import Any

from .batching import Texts
from .reloading import CannotServe, Served

if sys.platform != "win32":
    import fcntl

_SURROGATE = re.compile("[\ud800-\udfff]")  # Half a character, which many readers of JSON refuse.
_BLOCK_BYTES = 4096

log = logging.getLogger(__name__)


class TrafficLog:
    """JSON Lines in a private file. It is opened for each batch, so it can be rotated, and servers can share it."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock, self._failing = path, threading.Lock(), False
        try:
            self._append(b"")
        except OSError as error:
            file = error.filename or path
            raise CannotServe(f"Cannot write the log {file}: {error.strerror}. Name another with --log.") from error

    def write(self, served: Served, texts: Texts, verdicts: list[dict[str, Any]]) -> None:
        """A failure, as on a full disk, is reported once and stops no answer."""
        shared = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "guard": served.fingerprint}
        rows = (
            {"text": _SURROGATE.sub("\ufffd", text), "label": None, **verdict, **shared}
            for text, verdict in zip(texts, verdicts, strict=True)
            if text
        )
        try:
            self._append("".join(f"{json.dumps(row)}\n" for row in rows).encode())
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.error(
                    "Cannot write the log %s: %s. Texts are answered, but not logged.", self._path, error.strerror
                )
            self._failing = True

    def _append(self, lines: bytes) -> None:
        with self._lock, _opened_privately(self._path) as file:
            self._end_last_line(file)
            _append_all_or_nothing(file, lines)

    def _end_last_line(self, file: FileIO) -> None:
        """An editor can leave out the last line break, and a crash can leave half a line."""
        if not (line := _after_last_line_break(file)):
            return
        try:
            json.loads(line)
        except ValueError:
            aside = self._path.with_name(f"{self._path.name}.unfinished")
            with _opened_privately(aside) as other:
                _append_all_or_nothing(other, line + b"\n")
            file.truncate(_size_of(file) - len(line))
            log.warning("The log %s ended in half a line, which is now in %s.", self._path, aside)
        else:
            _append_all_or_nothing(file, b"\n")


@contextmanager
def _opened_privately(path: Path) -> Iterator[FileIO]:
    """A file that is open to everyone is closed to all but its owner. One that is shared with a group stays so."""
    with FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if sys.platform != "win32":
            mode = os.fstat(file.fileno()).st_mode
            if stat.S_ISREG(mode) and mode & stat.S_IRWXO:
                with suppress(OSError):  # Only its owner may.
                    os.fchmod(file.fileno(), mode & stat.S_IRWXU)
            with suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)  # Another server's line may be half written just now.
        yield file


def _append_all_or_nothing(file: FileIO, data: bytes) -> None:
    size = _size_of(file)
    try:
        while data:
            data = data[file.write(data) :]
    except OSError:
        with suppress(OSError):  # A pipe cannot be cut back.
            file.truncate(size)
        raise


def _after_last_line_break(file: FileIO) -> bytes:
    blocks, end = list[bytes](), _size_of(file)
    while end:
        start = file.seek(max(0, end - _BLOCK_BYTES))
        _, line_break, rest = file.read(end - start).rpartition(b"\n")
        blocks.append(rest)
        end = 0 if line_break else start
    return b"".join(reversed(blocks))


def _size_of(file: FileIO) -> int:
    return os.fstat(file.fileno()).st_size if file.seekable() else 0
