"""Chooses and checks the folder of an export, and writes it whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.files import replacing_output
from lightning_ood.runs.directory import Run

_NEEDED = {"export.json", "guard.onnx"}
_OWN = {
    *_NEEDED,
    "guard.onnx.data",
    "onnx_guard.py",
    "wording.py",
    "serve.py",
    "serving",
    "requirements.txt",
    "Dockerfile",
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


def check_free(folder: Path) -> None:
    """Refuse a folder that holds anything but an earlier export."""
    if file := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise UserError(f"{file} is a file, so it was left alone. Name a folder as --output.")
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    if names and not _NEEDED <= names <= _OWN:
        raise UserError(f"{folder} holds more than an earlier export, so it was left alone. Name a new --output.")


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` only if the block succeeds."""
    try:
        with replacing_output(folder.resolve()) as new:
            new.mkdir()
            yield new
            check_free(folder)
    except OSError as error:
        raise UserError(f"Cannot write the export to {folder}: {error.strerror or error}. Name another.") from error
