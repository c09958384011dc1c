"""The rule for every command's output: it replaces only an earlier version of itself, unless the user says otherwise.

For a file, that is what the same command wrote and nobody has changed since. The cache marks each such content.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.files import cache_dir, digest, sha256_of

STANDARD_OUTPUT = ("-", "/dev/stdout")


def left_alone(path: Path, cause: str) -> UserError:
    return UserError(f"{path} {cause}, so it was left alone. Name another place, or add --overwrite to replace it.")


@contextmanager
def claiming(outputs: Iterable[str | Path | None], command: str, overwrite: bool) -> Iterator[None]:
    """Refuse at once to replace files that are not `command`'s own. Afterwards, mark those that the block wrote."""
    paths = [Path(output).expanduser() for output in outputs if output and str(output) not in STANDARD_OUTPUT]
    before = {path: _version(path) for path in paths}
    for path in paths:
        if before[path] and not overwrite and not _is_marked(path, command):
            cause = f"may be an input or someone's work: it is not as `lightning {command}` wrote it"
            raise left_alone(path, cause)
    try:
        yield
    finally:
        for path in paths:
            if _version(path) not in (None, before[path]):
                with suppress(OSError):  # With a read-only cache, the next run asks for --overwrite.
                    mark = _mark(path, command)
                    mark.parent.mkdir(parents=True, exist_ok=True)
                    mark.touch()


def _version(path: Path) -> tuple[int, int] | None:
    """Return a value that changes when the file is replaced, or None if there is no content to lose."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on some names)
        return None
    found = path.stat()
    return (found.st_ino, found.st_mtime_ns) if found.st_size else None


def _is_marked(path: Path, command: str) -> bool:
    with suppress(OSError):
        return _mark(path, command).exists()
    return False


def _mark(path: Path, command: str) -> Path:
    return cache_dir() / "outputs" / digest([command, sha256_of(path)])
