"""Saves and loads the folder of a guard or a predictor, and detects damage to it. `kind` says which of the two it is.

The manifest, `<kind>.json`, names a subfolder and lists its files with their hashes. A save fills a new subfolder and
then replaces the manifest, which is one atomic step, so that at every moment the folder is whole.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from lightning_ood import __version__
from lightning_ood.errors import UserError
from lightning_ood.files import clear_temporaries, digest, replacing, sha256_of, write_text
from lightning_ood.outputs import left_alone
from lightning_ood.runs import hub
from lightning_ood.runs.directory import Run

FORMATS = {"guard": 3, "predictor": 2}
_PARTS = re.compile(r"parts-[0-9a-f]{16}")  # A save deletes these, so no user must pick such a name.
_CODE = (".py", ".bin")  # What transformers could run or unpickle.
_IF_RUN_HAS_NONE = {
    "guard": "Language models, ensembles and runs with --guard.detector null write none. Name a classifier's run. "
    "For sentence pairs, use `lightning paraphrase score`.",
    "predictor": "Name a run of `lightning paraphrase fit`.",
}

T = TypeVar("T")


def find(path: str | os.PathLike[str], kind: str) -> Path:
    """Return the saved folder, given that folder, its manifest, the folder of its run or its name on the Hub."""
    folder = hub.download(path, kind) if isinstance(path, hub.HubName) else Path(path).expanduser()
    manifest = f"{kind}.json"
    folder = folder.parent if folder.name == manifest and folder.is_file() else folder
    for candidate in (folder, folder / kind):
        if (candidate / manifest).is_file():
            return candidate
    if (run := Run(folder)).started or run.finished:
        run.read_results()  # For an unfinished run, this raises an error that says how to continue it.
        raise UserError(f"The run in {folder} has no {kind}. {_IF_RUN_HAS_NONE[kind]}")
    if (folder / "export.json").is_file():
        raise UserError(f"{folder} is an export, which its own onnx_guard.py runs. Name the guard that it was made of.")
    if (folder / "predictor.json").is_file():
        raise UserError(f"{folder} is a predictor of sentence pairs. Use `lightning paraphrase score`.")
    missing = "" if folder.is_absolute() or os.path.lexists(folder) else f" There is no such folder in {Path.cwd()}."
    raise UserError(
        f"{folder} holds no {kind}: it has no {manifest}.{missing} Name a {kind}'s folder, or a finished run's."
        f"{hub.hint(folder) if missing else ''}"
    )


def check_free(folder: Path, kind: str) -> None:
    """Refuse to save into a folder that holds anything but an earlier guard or predictor of the same kind."""
    if not folder.exists():
        return
    names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else [folder.name]
    others = [name for name in names if not name.startswith(".") and not _PARTS.fullmatch(name)]
    if others and not (f"{kind}.json" in others and any(map(_PARTS.fullmatch, names))):
        raise UserError(f"{folder} exists and is no {kind}, so it was left alone. Name a new or empty folder.")


def check_related(folder: Path, source: Path, kind: str, known_as: Iterable[str] = ()) -> None:
    """Refuse to replace a guard or predictor in `folder`, unless it goes back to the same fit as that in `source`.

    Args:
        known_as: The fingerprint of `source`, since format 1 did not store it.
    """
    if (folder / f"{kind}.json").exists() and _family(folder, kind).isdisjoint({*_family(source, kind), *known_as}):
        raise left_alone(folder, f"holds a {kind} that is not known to be related to the one in {source}")


def _family(folder: Path, kind: str) -> set[str]:
    """Return values of which related guards or predictors share one. A damaged manifest has none."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads((folder / f"{kind}.json").read_bytes())
        if kind == "predictor":  # Calibrating one leaves its trained models as they are.
            return {each for name, each in manifest["files"].items() if name.endswith("model.safetensors")}
        names = {
            manifest["digest"],
            manifest.get("fingerprint"),
            manifest.get("parent"),
            *manifest.get("ancestors", []),
        }
        return names - {None}
    return set()


def check_outside(output: str, folder: Path, option: str = "--output") -> None:
    """Refuse to write over a file of `folder`, or of the finished run that holds it."""
    home = folder.resolve()
    run = Run(home.parent)
    own = [home, *(run.path / name for name in run.existing_entries() if run.finished)]
    if any(map(Path(output).expanduser().resolve().is_relative_to, own)):
        raise UserError(f"{option} {output} lies among the own files of {folder} or of its run. Name another.")


def write(folder: Path, kind: str, fill: Callable[[Path], dict[str, Any]]) -> None:
    """Save to `folder`. `fill` writes the files into the subfolder it is given, and returns the manifest's fields."""
    try:
        check_free(folder, kind)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock").acquire(blocking=False):
            try:
                _replace(folder, kind, fill)
            finally:
                with suppress(OSError):
                    (folder / ".lock").unlink()
    except Timeout:
        raise UserError(
            f"Another process is saving a {kind} to {folder}. Wait for it, or use another folder."
        ) from None
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot save the {kind} to {folder}: {error}. Any earlier {kind} there is unchanged. Free some space, or "
            "use another folder."
        ) from error


def _replace(folder: Path, kind: str, fill: Callable[[Path], dict[str, Any]]) -> None:
    earlier = [entry for entry in folder.iterdir() if _PARTS.fullmatch(entry.name)]
    parts = folder / f"parts-{secrets.token_hex(8)}"
    clear_temporaries(folder, "parts-*")
    with replacing(parts) as new:
        new.mkdir()
        manifest = {"format": FORMATS[kind], "version": __version__, **fill(new), "parts": parts.name}
        for file in _files(new).values():
            if file.suffix in _CODE:
                raise UserError(f"A {kind} cannot hold {file.name}, as such a file can run code. Use another format.")
            # Safetensors keeps its files to their owner, and a server often runs as another user.
            file.chmod(new.stat().st_mode & 0o666)
        manifest["files"] = {name: sha256_of(file) for name, file in _files(new).items()}
    try:
        manifest["digest"] = digest(manifest)
        write_text(folder / f"{kind}.json", json.dumps(manifest, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
    except Exception:  # An interrupt could come after the manifest is in place. The next save clears up after it.
        shutil.rmtree(parts, ignore_errors=True)
        raise
    for entry in earlier:
        shutil.rmtree(entry, ignore_errors=True)


def load(folder: Path, kind: str, build: Callable[[dict[str, Any], Path], T]) -> T:
    """Call `build` with the manifest and the files' folder. Start again if a save replaces them meanwhile."""
    path = folder / f"{kind}.json"
    while True:
        before = _manifest_bytes(path)
        try:
            return build(*read(folder, kind))
        except Exception as error:
            if _manifest_bytes(path) != before:
                continue
            if isinstance(error, KeyError | TypeError | AttributeError | RuntimeError | OSError):
                raise damaged(path, f"it does not fit the other files ({error!r})") from error
            raise


def read(folder: Path, kind: str) -> tuple[dict[str, Any], Path]:
    """Return the manifest and the folder of the files, after checking that all are as they were saved."""
    path = folder / f"{kind}.json"
    try:
        manifest = json.loads(path.read_bytes())
        if (found := manifest["format"]) > (newest := FORMATS[kind]):
            raise UserError(f"{path} has format {found}, and this release reads up to {newest}. Upgrade lightning_ood.")
        if manifest.pop("digest") != digest(manifest) or not _PARTS.fullmatch(manifest["parts"]):
            raise damaged(path, "it was changed after it was saved")
        parts = folder / manifest["parts"]
        listed, present = manifest["files"], _files(parts)
        for name in {**listed, **present}:
            path = parts / name
            if name not in listed or path.suffix in _CODE:
                raise UserError(f"{path} is no part of a {kind}, and could change what it does. Remove that file.")
            if name not in present or not _has_hash(path, listed[name]):
                raise damaged(path, "it is cut short or changed" if name in present else "it is missing")
    except UserError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise damaged(path, repr(error)) from error
    return manifest, parts


def damaged(path: Path, cause: str) -> UserError:
    return UserError(f"Cannot load the folder, because {path} is damaged: {cause}. Copy the whole folder again.")


def _manifest_bytes(manifest: Path) -> bytes | None:
    with suppress(OSError):
        return manifest.read_bytes()
    return None


def _files(parts: Path) -> dict[str, Path]:
    """Return the files by relative name, without the hidden ones that file managers leave."""
    return {file.relative_to(parts).as_posix(): file for file in sorted(parts.rglob("[!.]*")) if file.is_file()}


def _has_hash(path: Path, expected: str) -> bool:
    """Check a file's hash. A JSON file may have other line ends, since git changes them between systems."""
    if sha256_of(path) == expected:
        return True
    if path.suffix != ".json":
        return False
    lines = path.read_bytes().replace(b"\r\n", b"\n").split(b"\n")
    return any(hashlib.sha256(end.join(lines)).hexdigest() == expected for end in (b"\n", b"\r\n"))
