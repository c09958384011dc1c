"""From a located data set to its splits."""

from collections.abc import Sequence

from lightning_ood.catalogue.download import fetch
from lightning_ood.catalogue.layout import Reader, Row
from lightning_ood.catalogue.locate import Location, Need, download_folder
from lightning_ood.catalogue.source import DataFile, damaged
from lightning_ood.corpus.splits import Split
from lightning_ood.errors import UserError


def read_all(needs: Sequence[Need], who: str, way_out: str = "") -> tuple[dict[str, dict[str, list[Row]]], list[str]]:
    """The rows by data set and split, and their departures. All that needs a manual download is reported first."""
    found = [(need, need.locate()) for need in needs]
    lines = []
    for need, location in found:
        if location is None:
            lines.append(f"{need.data_set.name} ({', '.join(need.splits)}). Do one of these:")
            lines += [f"  - {remedy}" for remedy in [*need.remedies(), *filter(None, [way_out])]]
    if lines:
        raise UserError("\n".join([f"{who} lacks data that needs a manual download.", *lines]))
    located = [(need, location) for need, location in found if location]
    for need, location in located:
        complete(need, location)
    rows = {need.data_set.name: read_rows(need, location) for need, location in located}
    return rows, [note for need, at in located for note in departures(need, at, rows[need.data_set.name])]


def complete(need: Need, location: Location) -> None:
    """Download what is missing, and check what was downloaded before. A user's own folder is taken as it is."""
    for file in location.layout.files(need.splits):
        path = location.paths[file.name]
        if file.download and path == download_folder() / need.data_set.name / file.name:
            fetch(file.download, path)


def read_rows(need: Need, location: Location) -> dict[str, list[Row]]:
    """The rows of each split. A file that several splits are cut from is parsed once."""
    parsed: dict[tuple[Reader, tuple[DataFile, ...]], list[Row]] = {}
    splits = {}
    for split in need.splits:
        part = location.layout.parts[split]
        sources = tuple(DataFile(location.paths[file.name], file.member) for file in part.files)
        if (part.read, sources) not in parsed:
            parsed[part.read, sources] = list(part.read(*sources))
        rows = parsed[part.read, sources]
        for cut in part.cuts:
            rows = cut(rows)
        if not rows:
            raise damaged(sources[0], f"no texts for the {split} split of {need.data_set.name}")
        splits[split] = rows
    return splits


def labelled(rows: list[Row], classes: Sequence[str]) -> Split:
    positions: dict[str | None, int] = {str(position): position for position in range(len(classes))}
    positions.update((name, position) for position, name in enumerate(classes))
    for row in rows:
        if row.label not in positions:
            known = f"the {len(classes)} classes ({', '.join(classes[:5])}{', ...' if len(classes) > 5 else ''})"
            cause = f"the label {row.label!r} is not the name or number of one of {known}"
            raise damaged(row.place, cause if row.label else "the label is missing")
    return Split([row.text for row in rows], [positions[row.label] for row in rows])


def departures(need: Need, location: Location, rows: dict[str, list[Row]]) -> list[str]:
    name, paper = need.data_set.name, need.data_set.sizes
    phrases = [f"{name} {location.layout.departure}"] if location.layout.departure else []
    if odd := [split for split in rows if split in paper and len(rows[split]) != paper[split]]:
        found = " / ".join(str(len(rows[split])) for split in odd)
        published = " / ".join(str(paper[split]) for split in odd)
        phrases.append(f"{name} {' / '.join(odd)} has {found} {need.data_set.unit}, not the paper's {published}")
    return phrases
