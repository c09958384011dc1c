"""Finds, downloads and reads SentEval's own files of the probing tasks."""

from pathlib import Path

from lightning_ood.catalogue.dataset import Download
from lightning_ood.catalogue.download import fetch
from lightning_ood.catalogue.loading import data_folders, download_folder
from lightning_ood.catalogue.readers import DataFile, damaged
from lightning_ood.corpus.probes import Task
from lightning_ood.corpus.splits import Split
from lightning_ood.errors import UserError

# No checksum is published. The commit fixes the content, and every row is checked when it is read.
URL = (
    "https://raw.githubusercontent.com/facebookresearch/SentEval/5d6dc117d1ac30357ddaeb7347fb5684e9b87015/data/probing"
)
_FILES = {"sentlen": ("sentence_length.txt", list("012345")), "bshift": ("bigram_shift.txt", ["O", "I"])}
_PARTS = ("tr", "va", "te")


def on_disk() -> dict[str, Path] | None:
    """Return each task's file, or None if any is missing."""
    paths = {task: _path(name) for task, (name, _) in _FILES.items()}
    return paths if all(map(Path.is_file, paths.values())) else None


def download() -> dict[str, Path]:
    """Return each task's file, after fetching those that are missing."""
    paths = {task: _path(name) for task, (name, _) in _FILES.items()}
    for task, path in paths.items():
        if not path.is_file():
            fetch(Download(url := f"{URL}/{path.name}", None, 8), path)
            try:
                read(task, path)
            except UserError as error:  # A proxy may have sent its login page.
                path.unlink(missing_ok=True)
                remedy = f"Fetch it yourself into {path}."
                raise UserError(f"What arrived from {url} is not SentEval's file. {remedy}") from error
    return paths


def read(task: str, path: Path) -> Task:
    classes = _FILES[task][1]
    rows: dict[str, list[tuple[str, int]]] = {part: [] for part in _PARTS}
    for place, line in DataFile(path).lines():
        fields = line.split("\t")
        if len(fields) < 3 or fields[0] not in rows or fields[1] not in classes or not fields[-1].strip():
            wanted = f"{'/'.join(_PARTS)}, {'/'.join(classes)} and a sentence, with tabs between them"
            raise damaged(place, f"a row must have {wanted}")
        rows[fields[0]].append((fields[-1], classes.index(fields[1])))
    for part, found in rows.items():
        if len({label for _, label in found}) < 2:
            raise damaged(path, f"the part {part!r} has fewer than two classes")
    return Task(*(Split([text for text, _ in found], [label for _, label in found]) for found in rows.values()))


def _path(name: str) -> Path:
    """Return where the file is, or else where a download puts it."""
    paths = (root / "senteval" / name for root in data_folders())
    return next(filter(Path.is_file, paths), download_folder() / "senteval" / name)
