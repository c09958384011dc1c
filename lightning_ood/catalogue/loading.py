"""Chooses which layout of a data set to read, from file names alone, and then downloads and reads it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_ood.catalogue.dataset import DataSet, File, Layout, Reader
from lightning_ood.catalogue.download import fetch
from lightning_ood.catalogue.readers import DataFile, damaged
from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.splits import Split
from lightning_ood.errors import UserError
from lightning_ood.files import cache_dir


def download_folder() -> Path:
    return cache_dir() / "data"


def data_folders() -> list[Path]:
    """Return where to look, in order: `LIGHTNING_OOD_DATA` if it is set, then the cache."""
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
        """Find the first layout that is on disk, else the first that downloads can complete, else None."""
        roots = data_folders()
        # LIGHTNING_OOD_DATA is searched alone first, so that nothing in the cache can override it.
        for searched in (roots[:1], roots):
            locations = [self._location(layout, searched) for layout in self.layouts]
            for location in locations:
                if not location.missing:
                    return location
        return next((each for each in locations if all(file.download for file in each.missing)), None)

    def nearest(self) -> "Location":
        """Find the layout with the most files on disk."""
        locations = (self._location(layout, data_folders()) for layout in self.layouts)
        return max(locations, key=lambda location: len(location.paths) - len(location.missing))

    def remedies(self) -> list[str]:
        """Describe each way to get the data by hand: what to fetch, and where to put it."""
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
            # Path.is_file would raise in a folder that may not be entered.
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


def read_all(
    needs: Sequence[Need], who: str, alternative: str = ""
) -> tuple[dict[str, dict[str, list[Example]]], list[str]]:
    """Return the examples by data set and split, and their departures from the paper, downloading what is missing.

    If any data needs a manual download, the error names all of it, and nothing is fetched. `who` is the subject of
    that message, and `alternative` a further remedy.
    """
    found = [(need, need.locate()) for need in needs]
    lines = []
    for need, location in found:
        if location is None:
            lines.append(f"{need.data_set.name} ({', '.join(need.splits)}). Do one of these:")
            lines += [f"  - {remedy}" for remedy in [*need.remedies(), *filter(None, [alternative])]]
    if lines:
        raise UserError("\n".join([f"{who} lacks data that needs a manual download.", *lines]))
    located = [(need, location) for need, location in found if location]
    for need, location in located:
        _download(need, location)
    rows = {need.data_set.name: read_rows(need, location) for need, location in located}
    return rows, [note for need, at in located for note in _departures(need, at, rows[need.data_set.name])]


def _download(need: Need, location: Location) -> None:
    """Download what is missing, and check what was downloaded before. A user's own folder is taken as it is."""
    for file in location.layout.files(need.splits):
        path = location.paths[file.name]
        if file.download and path == download_folder() / need.data_set.name / file.name:
            fetch(file.download, path)


def read_rows(need: Need, location: Location) -> dict[str, list[Example]]:
    """Return the examples of each split. A file that several splits are cut from is parsed once."""
    parsed: dict[tuple[Reader, tuple[DataFile, ...]], list[Example]] = {}
    splits = {}
    for split in need.splits:
        part = location.layout.parts[split]
        files = tuple(DataFile(location.paths[file.name], file.member) for file in part.files)
        if (part.read, files) not in parsed:
            parsed[part.read, files] = list(part.read(*files))
        rows = parsed[part.read, files]
        for step in part.steps:
            rows = step(rows)
        if not rows:
            raise damaged(files[0], f"no texts for the {split} split of {need.data_set.name}")
        splits[split] = rows
    return splits


def labelled(rows: list[Example], classes: Sequence[str]) -> Split:
    """Collect examples into a split. Each label must be the name or the position of one of `classes`."""
    positions: dict[str | None, int] = {str(position): position for position in range(len(classes))}
    positions.update((name, position) for position, name in enumerate(classes))
    for row in rows:
        if row.class_name not in positions:
            known = f"the {len(classes)} classes ({', '.join(classes[:5])}{', ...' if len(classes) > 5 else ''})"
            cause = f"the label {row.class_name!r} is not the name or number of one of {known}"
            raise damaged(row.where, cause if row.class_name else "the label is missing")
    return Split([row.text for row in rows], [positions[row.class_name] for row in rows])


def _departures(need: Need, location: Location, rows: dict[str, list[Example]]) -> list[str]:
    name, paper = need.data_set.name, need.data_set.sizes
    phrases = [f"{name} {location.layout.departure}"] if location.layout.departure else []
    if odd := [split for split in rows if split in paper and len(rows[split]) != paper[split]]:
        found = " / ".join(str(len(rows[split])) for split in odd)
        published = " / ".join(str(paper[split]) for split in odd)
        phrases.append(f"{name} {' / '.join(odd)} has {found} {need.data_set.unit}, not the paper's {published}")
    return phrases
