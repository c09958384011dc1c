"""Bytes, text and lines out of plain files, gzip files and archives. Nothing is ever extracted to disk."""

import gzip
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lightning_ood.errors import UserError


def damaged(place: object, cause: str) -> UserError:
    return UserError(f"{place}: {cause}. Correct the file, or replace it with a fresh copy.")


def decode(data: bytes, name: object) -> str:
    """UTF-8 text without a byte-order mark, and with Unix line ends."""
    try:
        return data.decode("utf-8").removeprefix("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        row = data.count(b"\n", 0, error.start) + 1
        raise damaged(f"{name}, row {row}", f"not UTF-8 text (byte {data[error.start]:#x})") from error


@dataclass(frozen=True)
class DataFile:
    """A file on disk, or the file in that archive whose path ends with `member`."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.member} in {self.path}" if self.member else str(self.path)

    def place(self, row: int) -> str:
        return f"{self}, row {row}"

    def text(self) -> str:
        return decode(self._bytes(), self)

    def lines(self) -> Iterator[tuple[str, str]]:
        """The place and content of each line that is not blank."""
        # Texts hold characters such as U+0085 and U+2028, at which `splitlines` would split too.
        for row, line in enumerate(self.text().split("\n"), start=1):
            if line.strip():
                yield self.place(row), line

    def members(self, wanted: Callable[[str], object]) -> Iterator[tuple[str, bytes]]:
        """The name and content of each wanted file in this archive."""
        with self._reading():
            if self.path.suffix == ".zip":
                with zipfile.ZipFile(self.path) as zipped:
                    yield from ((name, zipped.read(name)) for name in zipped.namelist() if wanted(name))
                return
            with tarfile.open(self.path) as tar:
                for entry in tar:
                    if entry.isfile() and wanted(entry.name) and (stream := tar.extractfile(entry)):
                        yield entry.name, stream.read()

    def _bytes(self) -> bytes:
        if self.member:
            for _, data in self.members(lambda name: f"/{name}".endswith(f"/{self.member}")):
                return data
            raise damaged(self.path, f"the archive holds no {self.member}")
        with self._reading():
            data = self.path.read_bytes()
            return gzip.decompress(data) if self.path.suffix == ".gz" else data

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError) as error:
            cause = str(error).partition("\n")[0].rstrip(":")
            raise damaged(self.path, f"cannot be unpacked ({cause})") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror or error}. Check its permissions.") from error
