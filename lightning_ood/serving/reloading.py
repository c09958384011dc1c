"""Holding the guard that answers, and taking a new one when its folder changes."""

import ctypes
import gc
import hashlib
import json
import logging
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_POLL_SECONDS, _RETRY_SECONDS = 1.0, 30.0
_OWN_FILES = ("guard.json", "parts-*/**/[!.]*", "export.json", "guard.onnx*", "*tokenizer.json")

log = logging.getLogger(__name__)


class CannotServe(ValueError):
    """The message names the cause."""


@dataclass(frozen=True, eq=False)
class Served:
    """A Python guard or an exported one, with its `guard.json` or `export.json`."""

    guard: Any
    manifest: dict[str, Any]
    fingerprint: str


def fingerprint_of(manifest: dict[str, Any]) -> str:
    """A hash of the whole manifest, which lists the hashes of the other files. An export stores it."""
    content = {key: value for key, value in manifest.items() if key != "fingerprint"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]


def _own_files(path: Path) -> tuple[Path, list[Path]]:
    """Return the folder of the guard, which lies within a run's, and its files. Any others there are ignored."""
    folder = path / "guard" if (path / "guard" / "guard.json").is_file() else path
    return folder, sorted(file for pattern in _OWN_FILES for file in folder.glob(pattern) if file.is_file())


def _check_export(folder: Path, manifest: dict[str, Any]) -> None:
    """A Python guard checks its own files. An export in format 1 has no hashes."""
    changed = [] if manifest.get("fingerprint") in (None, fingerprint_of(manifest)) else ["export.json"]
    for name, expected in manifest.get("files", {}).items():
        with (folder / name).open("rb") as file:
            changed += [] if hashlib.file_digest(file, "sha256").hexdigest() == expected else [name]
    if changed:
        raise ValueError(f"{folder / changed[0]} is cut short or changed. Copy the whole folder again.")


def load(path: Path, open_guard: Callable[[Path], Any]) -> Served:
    """Load from a private copy. Weights stay mapped from their files, which someone may overwrite at any time."""
    with ExitStack() as stack:
        try:
            folder, files = _own_files(path)
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            for file in files:
                (target := copy / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
        except OSError as error:
            raise CannotServe(f"Cannot copy {path} into the temporary folder (TMPDIR): {error}") from error
        try:
            is_export = (copy / "export.json").is_file()
            manifest = json.loads((copy / ("export.json" if is_export else "guard.json")).read_bytes())
            if is_export:
                _check_export(copy, manifest)
            guard = open_guard(copy)
            if guard.predict(["Where is the order that I placed?"])[0].reason == "model_failure":
                raise ValueError("its model fails on an ordinary text.")
        except Exception as error:  # Damage can show as any error.
            raise CannotServe(f"Cannot serve {folder}: {str(error).replace(str(copy), str(folder))}") from error
    return Served(guard, manifest, manifest.get("fingerprint") or fingerprint_of(manifest))


def _give_memory_back() -> None:
    """A model's layers refer to each other, so they need the collector. And glibc keeps what is freed unless asked."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Current:
    """The guard at a path, which may be a link. A request keeps the guard that it began with.

    Attributes:
        error: Why the path's present content is not served, or None if it is.
        reloads: How many changes were taken.
        failures: How many tries have failed.
    """

    def __init__(self, path: Path, open_guard: Callable[[Path], Any]) -> None:
        self._path, self._open_guard = path, open_guard
        self._tried = self._state_of_files()
        self.served = load(path, open_guard)
        self.error: str | None = None
        self.reloads = self.failures = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()
        (thread := threading.Thread(target=self._poll, args=[stop], daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _poll(self, stop: threading.Event) -> None:
        before, last_try = self._tried, 0.0
        while not stop.wait(_POLL_SECONDS):
            retry = self.error and time.monotonic() - last_try > _RETRY_SECONDS
            if (now := self._state_of_files()) == before and (now != self._tried or retry):  # Nobody is still writing.
                self._tried = now
                self.reload()
                stop.wait(_POLL_SECONDS)  # Most requests to the earlier guard have ended by then.
                _give_memory_back()
                last_try = time.monotonic()
            before = now

    def reload(self) -> None:
        try:
            self.served = load(self._path, self._open_guard)
        except CannotServe as error:
            if str(error) != self.error:
                log.error("%s The earlier guard goes on answering.", error)
            self.error, self.failures = str(error), self.failures + 1
        else:
            self.error, self.reloads = None, self.reloads + 1
            log.info("Now serving the guard %s.", self.served.fingerprint)

    def _state_of_files(self) -> list[tuple[Path, int, int, int]]:
        try:
            found = [(file, file.stat()) for file in _own_files(self._path)[1]]
        except OSError:  # A file went while the folder was listed.
            return []
        return [(file, each.st_ino, each.st_size, each.st_mtime_ns) for file, each in found]
