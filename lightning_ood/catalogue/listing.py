"""The state of each benchmark's data in words, from file names alone."""

from collections.abc import Sequence

from lightning_ood.catalogue.locate import Location, Need, data_folders
from lightning_ood.catalogue.registry import ALL_BENCHMARKS, BENCHMARKS, PAIR_SETS, whole
from lightning_ood.errors import unknown


def describe(names: Sequence[str] = ()) -> str:
    """A paragraph for each of these benchmarks, or for all but the CPU suite's, and one for each manual download."""
    *own, cache = data_folders()
    paragraphs = [[f"LIGHTNING_OOD_DATA: {own[0] if own else 'not set'}", f"Downloads go to:    {cache}"]]
    manual: dict[str, Need] = {}
    for name in names or [*BENCHMARKS, *PAIR_SETS]:
        if name not in (known := [*ALL_BENCHMARKS, *PAIR_SETS]):
            raise unknown("benchmark", name, known)
        needs = [whole(name)] if name in PAIR_SETS else ALL_BENCHMARKS[name].needs
        kind = "sentence pairs" if name in PAIR_SETS else f"OOD: {', '.join(ALL_BENCHMARKS[name].ood) or 'hidden'}"
        found = [(need, need.locate()) for need in needs]
        lines = [f"{name}: {_state([location for _, location in found])} ({kind})"]
        for need, location in found:
            name = need.data_set.name
            first, *further = _details(need, location)
            lines += [f"  {name:<15}{first}", *(f"{'':<17}{line}" for line in further)]
            # Instructions for all of a data set's splits also serve a benchmark that needs only one.
            if location is None and (name not in manual or len(need.splits) > len(manual[name].splits)):
                manual[name] = need
        paragraphs.append(lines)
    for name, need in manual.items():
        paragraphs.append([f"To get {name}, do one of these:", *(f"  - {remedy}" for remedy in need.remedies())])
    return "\n\n".join("\n".join(lines) for lines in paragraphs)


def _state(locations: list[Location | None]) -> str:
    if not all(locations):
        return "needs a manual download"
    sizes = [file.download.megabytes for each in locations if each for file in each.missing if file.download]
    return f"downloads {sum(sizes):.3g} MB on first use" if sizes else "ready"


def _details(need: Need, location: Location | None) -> list[str]:
    if location is None:
        nearest = need.nearest()
        lacking = ", ".join(file.name for file in nearest.missing)
        partly = [f"partly in {folder}, which lacks {lacking}: see below" for folder in nearest.folders]
        return partly or ["missing: see below"]
    lines = [f"on disk in {folder} ({location.layout.title})" for folder in location.folders]
    lines += [f"will download {file.download.url}" for file in location.missing if file.download]
    if location.layout.departure:
        lines.append(f"note: {need.data_set.name} {location.layout.departure}")
    return lines
