"""Sources and layouts that several entries share."""

from collections.abc import Mapping

from lightning_ood.catalogue.formats import JsonLines
from lightning_ood.catalogue.layout import Download, File, Layout, Part

# Our name for each split, and the one that most publishers use.
DEV_NAMES = {"train": "train", "validation": "dev", "test": "test"}
REBUILT = "splits are rebuilt, not the paper's rows"
CONVERTED = "is a converted copy, not the paper's rows"


def github(
    repository: str, commit: str, path: str, sha256: str | None, megabytes: float, name: str | None = None
) -> File:
    url = f"https://raw.githubusercontent.com/{repository}/{commit}/{path}"
    return File(name or path.rpartition("/")[2], Download(url, sha256, megabytes))


def drive(identifier: str) -> str:
    return f"https://drive.google.com/file/d/{identifier}"


def unzip(what: str) -> str:
    """The `Layout.manual` of an archive."""
    return f"Fetch {what} and unzip it in {{root}}, so that {{folder}} holds {{files}}."


def put(what: str) -> str:
    """The `Layout.manual` of single files."""
    return f"Fetch {what} and put {{files}} in {{folder}}."


def authors(folder: str, parts: Mapping[str, Part]) -> Layout:
    """A folder of the archive that comes with the GNOME paper. No checksum of it is published."""
    return Layout(
        "the GNOME authors' archive",
        parts,
        manual=unzip(f"the paper's own files, nlp_ood_datasets.zip, from {drive('1QeEF_nGV-RqNbcsm0hjAhyVj7g2eLJas')}"),
        unpacked=f"dataset/{folder}",
    )


def converted(*names: str, departure: str | None = None) -> Layout:
    """A file of `{"text", "label"}` lines for each split, named after it."""
    parts = {name.partition(".")[0]: Part(name, JsonLines()) for name in names}
    return Layout("JSON lines", parts, departure=departure)
