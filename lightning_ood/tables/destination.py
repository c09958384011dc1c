"""Where output goes, and which places are refused."""

import os
import shutil
import stat
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lightning_ood.errors import UserError
from lightning_ood.files import replacing
from lightning_ood.tables.sources import expanded
from lightning_ood.tables.table import Table


class Destination:
    """Standard output, a device or pipe, or a file, which is written whole or not at all."""

    def __init__(self, output: str | os.PathLike[str] | None, table: Table, suffixes: Collection[str]) -> None:
        self._path = None if output is None or os.fspath(output) in ("-", "/dev/stdout") else expanded(output)
        self._name = str(self._path or "standard output")
        self.suffix = self._path.suffix.lower() if self._path else ""
        with self.writing():
            found = self._stat()
        self._is_file = found is None or stat.S_ISREG(found.st_mode)
        if found and self._is_file and table.stat and os.path.samestat(found, table.stat):
            raise UserError(f"Cannot write to {self._name}: it is the input file. Name another with --output.")
        if self._path is None:
            return
        if (found and stat.S_ISDIR(found.st_mode)) or str(output).endswith(("/", os.sep)):
            raise UserError(f"{self._name} is a folder. Name a file with --output, such as {self._path / 'out.csv'}.")
        if self._is_file and self.suffix not in suffixes:
            raise UserError(f"Cannot tell what format {self._name} should have. End it in: {', '.join(suffixes)}.")
        if found and not os.access(self._path, os.W_OK):
            raise UserError(f"Cannot write to {self._name}: it is read-only. Name another file with --output.")

    @property
    def folder(self) -> Path | None:
        """Where temporary files should go, if not to the system's folder for them, which may lie in memory."""
        return self._path.resolve().parent if self._path and self._is_file else None

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        if self._path is None:
            with self.writing():
                sys.stdout.flush()
            yield sys.stdout.buffer
            return
        with ExitStack() as stack:
            with self.writing():
                # Renaming onto a link would replace the link, and not the file that it names.
                path = stack.enter_context(replacing(self._path.resolve())) if self._is_file else self._path
                stream = path.open("wb")
                stack.callback(abandon, stream)
                if self._is_file:
                    with suppress(OSError):
                        shutil.copymode(self._path, path)
            yield stream
            with self.writing():
                stream.close()
                stack.close()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Report the system's refusals in this block as the output's."""
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise UserError(
                f"Cannot write to {self._name}: {error.strerror or error}. "
                "Check the path, its permissions and the free space, or name another place with --output."
            ) from None

    def _stat(self) -> os.stat_result | None:
        # Neither a new file nor a stand-in for standard output has a status.
        with suppress(FileNotFoundError, ValueError):
            return self._path.stat() if self._path else os.fstat(sys.stdout.fileno())
        return None


def abandon(stream: BinaryIO) -> None:
    """Close a stream whose content no longer matters. On a full disk, closing would raise over the first error."""
    with suppress(OSError):
        stream.close()
