"""A folder that is replaced as a whole, and whose damage shows.

`guard.json` names a subfolder and lists its files with their hashes. A save fills a new subfolder and then replaces
`guard.json`, which is one atomic step, so that at every moment the folder holds a whole guard.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from lightning_ood import __version__
from lightning_ood.errors import UserError
from lightning_ood.files import digest, write_text
from lightning_ood.runs.directory import Run

FORMAT = 1
MANIFEST = "guard.json"
_PARTS = re.compile(r"parts-[0-9a-f]{16}")  # No name that a user would give, since a save deletes the earlier ones.
_CODE = (".py", ".bin")  # What transformers could run or unpickle.


def find(path: str | os.PathLike[str]) -> Path:
    """The guard's folder, given that or its run's."""
    folder = Path(path).expanduser()
    folder = folder.parent if folder.name == MANIFEST and folder.is_file() else folder
    run = Run(folder)
    for candidate in (folder, run.guard):
        if (candidate / MANIFEST).is_file():
            return candidate
    if run.started or run.finished:
        run.read_results()  # An unfinished run says how to go on.
        raise UserError(
            f"The run in {folder} has no guard. Language models, ensembles and runs with --guard.detector null write "
            "none. Name a classifier's run."
        )
    raise UserError(f"{folder} holds no guard: it has no {MANIFEST}. Name a guard's folder, or a finished run's.")


def check_free(folder: Path) -> None:
    """A guard may replace another, but it joins no other files."""
    names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else [folder.name] * folder.exists()
    others = [name for name in names if not name.startswith(".") and not _PARTS.fullmatch(name)]
    if others and not (MANIFEST in others and any(map(_PARTS.fullmatch, names))):
        raise UserError(f"{folder} exists and is no guard, so it was left alone. Name a new or empty folder.")


def write(folder: Path, fill: Callable[[Path], dict[str, Any]]) -> None:
    """`fill` writes the files into the folder that it is given, and returns the rest of the manifest."""
    try:
        check_free(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock").acquire(blocking=False):
            try:
                _replace(folder, fill)
            finally:
                with suppress(OSError):
                    (folder / ".lock").unlink()
    except Timeout:
        raise UserError(f"Another process is saving a guard to {folder}. Wait for it, or use another folder.") from None
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot save the guard to {folder}: {error}. Any earlier guard there is unchanged. Free some space, or "
            "use another folder."
        ) from error


def _replace(folder: Path, fill: Callable[[Path], dict[str, Any]]) -> None:
    earlier = [entry for entry in folder.iterdir() if _PARTS.fullmatch(entry.name)]
    parts = folder / f"parts-{secrets.token_hex(8)}"
    parts.mkdir()
    try:
        manifest = {"format": FORMAT, "version": __version__, **fill(parts), "parts": parts.name}
        files = _files(parts)
        for file in files.values():
            # Safetensors keeps its files to their owner, and a server often runs as another user.
            file.chmod(parts.stat().st_mode & 0o666)
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        manifest["files"] = {name: _sha256(file) for name, file in files.items()}
        manifest["digest"] = digest(manifest)
        write_text(folder / MANIFEST, json.dumps(manifest, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
    except Exception:  # An interrupt could come after the manifest is in place. The next save clears up after it.
        shutil.rmtree(parts, ignore_errors=True)
        raise
    for entry in earlier:
        shutil.rmtree(entry, ignore_errors=True)


def read(folder: Path) -> tuple[dict[str, Any], Path]:
    """The manifest, and the folder of the files, all of which are as they were saved."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if (found := manifest["format"]) > FORMAT:
            raise UserError(f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade lightning_ood.")
        if manifest.pop("digest") != digest(manifest) or not _PARTS.fullmatch(manifest["parts"]):
            raise damaged(path, "it was changed after it was saved")
        parts = folder / manifest["parts"]
        listed, present = manifest["files"], _files(parts)
        for name in {**listed, **present}:
            path = parts / name
            if name not in listed or path.suffix in _CODE:
                raise UserError(f"{path} is no part of a guard, and could change what it does. Remove that file.")
            if name not in present or _sha256(path) != listed[name]:
                raise damaged(path, "it is cut short or changed" if name in present else "it is missing")
    except UserError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise damaged(path, repr(error)) from error
    return manifest, parts


def stamp(folder: Path) -> bytes | None:
    """Changes with each save."""
    with suppress(OSError):
        return (folder / MANIFEST).read_bytes()
    return None


def damaged(path: Path, cause: str) -> UserError:
    return UserError(f"Cannot load the guard, because {path} is damaged: {cause}. Copy the whole folder again.")


def _files(parts: Path) -> dict[str, Path]:
    """Without the hidden ones that file managers leave."""
    return {file.relative_to(parts).as_posix(): file for file in sorted(parts.rglob("[!.]*")) if file.is_file()}


def _sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
