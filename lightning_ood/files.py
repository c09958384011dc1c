"""Where the cache lies, and how files get written whole or not at all."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def cache_dir() -> Path:
    """The folder for downloads and pre-trained features. `LIGHTNING_OOD_CACHE` moves it."""
    if moved := os.environ.get("LIGHTNING_OOD_CACHE"):
        return Path(moved).expanduser()
    from platformdirs import user_cache_path  # `scripts/gpu_check` does without it.

    return user_cache_path("lightning_ood")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        with suppress(PermissionError), temporary.open("r+b") as file:  # It may have been made read-only.
            os.fsync(file.fileno())  # Otherwise a power cut could keep the new name and lose the content.
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    """A second name for the same file where the disk allows it. So neither may be changed in place, only replaced."""
    with replacing(target) as temporary:
        try:
            os.link(source, temporary)
        except OSError:
            shutil.copyfile(source, temporary)


def clear_temporaries(folder: Path) -> None:
    """Those that a killed `replacing` left in `folder`. Nothing else may be writing there."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 32}.tmp"):
        path.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def digest(value: object) -> str:
    """A short hash of a JSON value, the same in every process and for every order of keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
