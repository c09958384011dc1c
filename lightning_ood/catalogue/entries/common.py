"""Files and layouts that several entries share."""

from collections.abc import Callable, Mapping
from pathlib import Path

from lightning_ood.catalogue.dataset import Download, File, Layout, Part
from lightning_ood.catalogue.readers import JsonLines

# Our name for each split, and the one that most publishers use.
DEV_NAMES = {"train": "train", "validation": "dev", "test": "test"}
REBUILT = "splits are rebuilt, not the paper's rows"
CONVERTED = "is a converted copy, not the paper's rows"


def hosted(url: str, sha256: str | None, megabytes: float, name: str | None = None) -> File:
    """Describe a file that is downloaded, and saved under `name` or else under the last part of its address."""
    return File(name or url.rpartition("/")[2], Download(url, sha256, megabytes))


def github(repository: str, commit: str, folder: str) -> Callable[[str, str | None, float], File]:
    """Return a function that describes a file in this folder of a commit, given its name, checksum and megabytes."""
    url = f"https://raw.githubusercontent.com/{repository}/{commit}/{folder}"
    return lambda name, sha256, megabytes: hosted(f"{url}/{name}", sha256, megabytes)


def drive(identifier: str) -> str:
    return f"https://drive.google.com/file/d/{identifier}"


def unzip(what: str) -> str:
    """Return the `Layout.manual` instructions for an archive."""
    return f"Fetch {what} and unzip it in {{root}}, so that {{folder}} holds {{files}}."


def put(what: str) -> str:
    """Return the `Layout.manual` instructions for single files."""
    return f"Fetch {what} and put {{files}} in {{folder}}."


def authors(folder: str, parts: Mapping[str, Part]) -> Layout:
    """Describe a folder of the archive that comes with the GNOME paper. No checksum of it is published."""
    return Layout(
        "the GNOME authors' archive",
        parts,
        manual=unzip(f"the paper's own files, nlp_ood_datasets.zip, from {drive('1QeEF_nGV-RqNbcsm0hjAhyVj7g2eLJas')}"),
        unpacked=f"dataset/{folder}",
    )


def converted(*names: str, departure: str | None = None) -> Layout:
    """Describe a file of `{"text", "label"}` lines for each split, named after the split."""
    parts = {name.partition(".")[0]: Part(name, JsonLines()) for name in names}
    return Layout("JSON lines", parts, departure=departure)


def shipped(folder: str, parts: Mapping[str, Part]) -> Layout:
    """Describe a sample that lies in this folder of the package."""
    manual = "Install lightning-ood again: {folder} lacks {files}."
    departure = "is a model-written sample and no evidence of quality"
    return Layout("ships with the package", parts, manual, Path(__file__).parents[1] / folder, departure)
