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
    paths = {task: _find(name) for task, (name, _) in _FILES.items()}
    return {task: path for task, path in paths.items() if path} if all(paths.values()) else None


def download() -> dict[str, Path]:
    paths = {}
    for task, (name, _) in _FILES.items():
        paths[task] = _find(name) or download_folder() / "senteval" / name
        if not paths[task].is_file():
            fetch(Download(f"{URL}/{name}", None, 8), paths[task])
            try:
                read(task, paths[task])
            except UserError as error:  # A proxy's login page, say.
                paths[task].unlink(missing_ok=True)
                raise UserError(
                    f"What arrived from {URL}/{name} is not SentEval's file. Fetch it yourself into {paths[task]}."
                ) from error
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


def _find(name: str) -> Path | None:
    return next((path for root in data_folders() if (path := root / "senteval" / name).is_file()), None)
