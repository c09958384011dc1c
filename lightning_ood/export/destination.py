"""Chooses and checks the folder of an export, and writes it whole or not at all."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.files import replacing_output, sha256_of
from lightning_ood.outputs import left_alone
from lightning_ood.runs.directory import Run

_MANIFEST = "export.json"
_NEEDED = {_MANIFEST, "guard.onnx"}
_OWN = {
    *_NEEDED,
    "guard.onnx.data",
    "onnx_guard.py",
    "wording.py",
    "serve.py",
    "serving",
    "requirements.txt",
    "Dockerfile",
    ".dockerignore",
    "tokenizer.json",
    "pre_tokenizer.json",
    "__pycache__",
}


def run_of(guard: Path) -> Run | None:
    """Return the finished run that wrote this guard, if it still lies there."""
    run = Run(guard.resolve().parent)
    return run if run.finished and run.guard == guard.resolve() else None


def beside(guard: Path, int8: bool) -> Path:
    """Return the default folder for a guard's export: `RUN/onnx`, or `GUARD-onnx`."""
    guard = guard if guard.name.strip(".") else guard.resolve()
    name = "onnx" if run_of(guard) else f"{guard.name}-onnx"
    return guard.with_name(f"{name}-int8" if int8 else name)


def hashes_of(folder: Path) -> dict[str, str]:
    """Return the hash of each file but the manifest, by its relative name. Python's compiled files do not count."""
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    return {name: sha256_of(file) for name, file in files.items() if name != _MANIFEST and "__pycache__/" not in name}


def check_free(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that holds anything but an earlier export and, unless `overwrite`, one that was changed."""
    if file := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise UserError(f"{file} is a file, so it was left alone. Name a folder as --output.")
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    if names and not _NEEDED <= names <= _OWN:
        other = min(names - _OWN or names)
        raise UserError(
            f"{folder} holds more than an earlier export, such as {other}, so it was left alone. Move that away, or "
            "name a new --output."
        )
    if names and not overwrite:
        _check_unchanged(folder)


def _check_unchanged(folder: Path) -> None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        written = manifest["files"] | manifest["programs"]
    except (ValueError, KeyError, TypeError):
        raise left_alone(folder, "holds an export that does not say whether its files were edited") from None
    if changed := [name for name, found in hashes_of(folder).items() if written.get(name) != found]:
        raise left_alone(folder / changed[0], "was edited or added after the export")


@contextmanager
def replacing_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` only if the block succeeds."""
    try:
        with replacing_output(folder.resolve()) as new:
            new.mkdir()
            yield new
            check_free(folder, overwrite)
    except OSError as error:
        raise UserError(f"Cannot write the export to {folder}: {error.strerror or error}. Name another.") from error
