"""Where the cache lies, and how files get written whole or not at all."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

_RANDOM = "[0-9a-f]" * 32


def cache_dir() -> Path:
    """Return the folder for downloads and pre-trained features. `LIGHTNING_OOD_CACHE` moves it."""
    if moved := os.environ.get("LIGHTNING_OOD_CACHE"):
        return Path(moved).expanduser()
    from platformdirs import user_cache_path  # Imported late, as `scripts/gpu_check` runs without it.

    return user_cache_path("lightning_ood")


@contextmanager
def replacing(path: Path, new: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path at which to make a file or a folder, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    new, old = new or _temporary_for(path), _temporary_for(path)
    try:
        yield new
        for file in filter(Path.is_file, [new, *new.rglob("*")]):
            with suppress(PermissionError), file.open("r+b") as stream:  # It may have been made read-only.
                os.fsync(stream.fileno())  # Otherwise a power cut could keep the new name and lose the content.
        if new.is_dir() and path.is_dir():  # Unlike a file, a folder cannot be renamed over another.
            path.rename(old)
        new.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        _remove(new)
        _remove(old)


@contextmanager
def replacing_output(path: Path) -> Iterator[Path]:
    """Do as `replacing`, for long work in a user's own folder. First delete what killed calls have left there.

    Each call holds a lock beside its temporary path, which the system releases if the process dies.
    """
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    for left in [*path.parent.glob(f".*.{_RANDOM}.lock"), *path.parent.glob(f".{escape(path.name)}.{_RANDOM}.tmp")]:
        with suppress(OSError):  # That includes the timeout, if its writer is alive.
            with FileLock(left.with_suffix(".lock")).acquire(blocking=False):
                _remove(left.with_suffix(".tmp"))
            _remove(left.with_suffix(".lock"))
    lock = _temporary_for(path).with_suffix(".lock")
    try:
        with FileLock(lock), replacing(path, lock.with_suffix(".tmp")) as new:
            yield new
    finally:
        with suppress(OSError):
            lock.unlink()


def _temporary_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` a hard link to `source`, or else a copy. Afterwards neither may be changed in place."""
    with replacing(target) as temporary:
        try:
            os.link(source, temporary)
        except OSError:
            shutil.copyfile(source, temporary)


def clear_temporaries(folder: Path, name: str = "*") -> None:
    """Delete what a killed `replacing` of `name` left in `folder`. No other process may be writing it."""
    for path in folder.glob(f".{name}.{_RANDOM}.tmp"):
        _remove(path)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest(value: object) -> str:
    """Return a short hash of a JSON value, the same in every process and for every order of keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
