"""Holding the guard that answers, and taking a new one when its folder changes."""

import gc
import hashlib
import json
import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_POLL_SECONDS = 1.0

log = logging.getLogger(__name__)


class CannotServe(ValueError):
    """The message names the cause."""


@dataclass(frozen=True, eq=False)
class Served:
    """A Python guard or an exported one, with its `guard.json` or `export.json`."""

    guard: Any
    manifest: dict[str, Any]

    @property
    def fingerprint(self) -> str | None:
        """None for a guard or an export in format 1."""
        return self.manifest.get("fingerprint")


def load(folder: Path, open_guard: Callable[[Path], Any]) -> Served:
    """Load from a private copy. Weights stay mapped from their files, which someone may overwrite at any time."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as private:
        copy = Path(private, "guard")
        try:
            shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
            is_export = (copy / "export.json").is_file()
            manifest = json.loads((copy / ("export.json" if is_export else "guard.json")).read_bytes())
            for name, expected in manifest.get("files", {}).items() if is_export else ():
                with (copy / name).open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                        raise ValueError(f"{copy / name} is cut short or changed. Copy the whole folder again.")
            guard = open_guard(copy)
            if guard.predict(["Where is the order that I placed?"])[0].reason == "model_failure":
                raise ValueError("its model fails on an ordinary text.")
        except Exception as error:  # Damage can show as any error.
            raise CannotServe(f"Cannot serve {folder}: {str(error).replace(str(copy), str(folder))}") from error
    return Served(guard, manifest)


class Current:
    """The guard in a folder. A request keeps the guard that it began with.

    Attributes:
        error: Why the folder's present content is not served, or None if it is.
        reloads: How many changes were taken.
        failures: How many could not be loaded.
    """

    def __init__(self, folder: Path, open_guard: Callable[[Path], Any]) -> None:
        self._folder, self._open_guard = folder, open_guard
        self._tried = self._files()
        self.served = load(folder, open_guard)
        self.error: str | None = None
        self.reloads = self.failures = 0

    def watch(self) -> None:
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        before = self._tried
        while True:
            time.sleep(_POLL_SECONDS)
            if (now := self._files()) == before != self._tried:  # It has changed, and nobody is still writing.
                self._tried = now
                self.reload()
            before = now

    def reload(self) -> None:
        try:
            self.served = load(self._folder, self._open_guard)
        except CannotServe as error:
            self.error, self.failures = str(error), self.failures + 1
            log.error("%s The earlier guard goes on answering.", error)
        else:
            self.error, self.reloads = None, self.reloads + 1
            log.info("Now serving the guard %s.", self.served.fingerprint)
        gc.collect()  # A model's layers refer to each other, and would wait long for the collector.

    def _files(self) -> list[tuple[str, int, int, int]]:
        try:
            paths = [path for path in sorted(self._folder.rglob("[!.]*")) if path.suffix != ".pyc" and path.is_file()]
            return [
                (str(path), found.st_ino, found.st_size, found.st_mtime_ns) for path in paths for found in [path.stat()]
            ]
        except OSError:  # A file went while the folder was listed.
            return []
