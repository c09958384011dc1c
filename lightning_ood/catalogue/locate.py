"""Decide which layout of a data set to read, and from where, by looking at file names alone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_ood.catalogue.layout import DataSet, File, Layout
from lightning_ood.errors import UserError
from lightning_ood.files import cache_dir


def download_folder() -> Path:
    return cache_dir() / "data"


def data_folders() -> list[Path]:
    """Where to look, in order: `LIGHTNING_OOD_DATA` if it is set, then the cache."""
    named = os.environ.get("LIGHTNING_OOD_DATA")
    if not named:
        return [download_folder()]
    folder = Path(named).expanduser().absolute()
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise UserError(
            f"LIGHTNING_OOD_DATA is set to {folder}, which {problem}. "
            "Set it to the folder that holds one folder per data set, or unset it to download into the cache."
        )
    return [folder, download_folder()]


@dataclass(frozen=True)
class Need:
    """The splits of one data set that a benchmark uses. They all come from one layout, so they never overlap."""

    data_set: DataSet
    splits: Sequence[str]

    @property
    def layouts(self) -> list[Layout]:
        return [layout for layout in self.data_set.layouts if set(self.splits) <= set(layout.parts)]

    def locate(self) -> "Location | None":
        """The first layout that is on disk, else the first that downloads can complete, else None."""
        roots = data_folders()
        # LIGHTNING_OOD_DATA is searched alone first, so that nothing in the cache can override it.
        for searched in (roots[:1], roots):
            locations = [self._location(layout, searched) for layout in self.layouts]
            for location in locations:
                if not location.missing:
                    return location
        return next((each for each in locations if all(file.download for file in each.missing)), None)

    def nearest(self) -> "Location":
        """The layout with the most files on disk."""
        locations = (self._location(layout, data_folders()) for layout in self.layouts)
        return max(locations, key=lambda location: len(location.paths) - len(location.missing))

    def remedies(self) -> list[str]:
        """Each way to get the data by hand: what to fetch, and where to put it."""
        root = data_folders()[0]
        remedies = []
        for layout in self.layouts:
            if layout.manual:
                files = self._location(layout, data_folders()).missing
                names = ", ".join(file.name for file in files if not file.download)
                folder = root / (layout.unpacked or self.data_set.name)
                remedies.append(layout.manual.format(root=root, folder=folder, files=names))
        return remedies

    def _location(self, layout: Layout, roots: list[Path]) -> "Location":
        names = [self.data_set.name] if layout.unpacked is None else [layout.unpacked, self.data_set.name]
        paths = {}
        for file in layout.files(self.splits):
            candidates = (root / name / file.name for root in roots for name in names)
            # Unlike Path.is_file, this takes a folder that may not be entered for one without the file.
            paths[file] = next(filter(os.path.isfile, candidates), None)
        target = download_folder() / self.data_set.name
        return Location(
            layout,
            {file.name: path or target / file.name for file, path in paths.items()},
            [file for file, path in paths.items() if path is None],
        )


@dataclass(frozen=True)
class Location:
    """A layout, the path that each of its files has or will have, and the files that are not there yet."""

    layout: Layout
    paths: dict[str, Path]
    missing: list[File]

    @property
    def folders(self) -> list[Path]:
        """The folders in which some of the files were found."""
        absent = {file.name for file in self.missing}
        return sorted({path.parents[name.count("/")] for name, path in self.paths.items() if name not in absent})
