"""Every public benchmark and pair set by name, and the report on their data that `lightning datasets` prints."""

from collections.abc import Mapping, Sequence

from lightning_ood.catalogue.benchmark import Listed, PairSet
from lightning_ood.catalogue.dataset import DataSet
from lightning_ood.catalogue.entries.cross_task import MULTI30K, NEWSGROUPS, RTE, SNLI, TREC, WMT16
from lightning_ood.catalogue.entries.intents import CLINC, QUICKSTART, ROSTD
from lightning_ood.catalogue.entries.news import AGNEWS, NEWS_CATEGORY
from lightning_ood.catalogue.entries.pairs import PAWS, PIT, QQP, QUESTIONS, STATEMENTS, WMT17
from lightning_ood.catalogue.entries.sentiment import IMDB, SST2
from lightning_ood.catalogue.entries.toxicity import JIGSAW, TWITTER
from lightning_ood.catalogue.loading import Location, Need, data_folders, read_all
from lightning_ood.catalogue.open_intent import OPEN_INTENT
from lightning_ood.catalogue.open_set import OPEN_SET, OpenSetTask
from lightning_ood.catalogue.readers import damaged
from lightning_ood.catalogue.reduced import REDUCED
from lightning_ood.corpus.examples import Example, pairs_of
from lightning_ood.corpus.splits import ID_SPLITS, Pairs
from lightning_ood.errors import UserError, unknown


def _tests(*data_sets: DataSet) -> dict[str, tuple[DataSet, str]]:
    """Use the test splits of these data sets as OOD sets."""
    return {data_set.name: (data_set, "test") for data_set in data_sets}


_OTHER_TASKS = (TREC, MULTI30K, WMT16, RTE, SNLI)
_QUICKSTART_OOD = {name: (QUICKSTART, name) for name in ("new_intents", "other_style")}
_GAPX = ("qqp", "paws", "pit", "wmt17")

_ENTRIES: list[Listed | PairSet | OpenSetTask] = [
    Listed("sst2", SST2, _tests(IMDB)),
    Listed("imdb", IMDB, _tests(SST2)),
    Listed("twitter", TWITTER, _tests(JIGSAW), metric="macro_f1"),
    Listed("jigsaw", JIGSAW, _tests(TWITTER), metric="macro_f1"),
    *(Listed(each.name, each, {f"{each.name}_ood": (each, "ood")}) for each in (AGNEWS, NEWS_CATEGORY, ROSTD, CLINC)),
    Listed("cross_task_sst2", SST2, _tests(NEWSGROUPS, *_OTHER_TASKS)),
    Listed("cross_task_20ng", NEWSGROUPS, _tests(SST2, *_OTHER_TASKS)),
    Listed("quickstart", QUICKSTART, _QUICKSTART_OOD, splits=ID_SPLITS, published=False),
    *REDUCED.values(),
    *OPEN_INTENT.values(),
    *(PairSet(each, _GAPX, published=True) for each in (QQP, PAWS, PIT, WMT17)),
    PairSet(QUESTIONS, ["statements"]),
    PairSet(STATEMENTS),
    *OPEN_SET.values(),
]
CATALOGUE = {entry.name: entry for entry in _ENTRIES}
BENCHMARKS = {name: entry for name, entry in CATALOGUE.items() if isinstance(entry, Listed)}
PAIR_SETS = {name: entry for name, entry in CATALOGUE.items() if isinstance(entry, PairSet)}


def get_benchmark(name: str) -> Listed:
    """Return the benchmark of that name. Nothing is read or fetched until its `load` is called."""
    if name not in BENCHMARKS:
        raise unknown("benchmark", name, BENCHMARKS)
    return BENCHMARKS[name]


def load_pairs(wanted: Mapping[str, Sequence[str]]) -> tuple[dict[str, dict[str, Pairs]], list[str]]:
    """Return the wanted splits of each named pair set, and how they depart from the paper's."""
    needs = []
    for name, splits in wanted.items():
        if name not in PAIR_SETS:
            raise UserError(f"{unknown('data set of pairs', name, PAIR_SETS)} A file of your own is NAME=FILE.")
        needs.append(Need(PAIR_SETS[name].data_set, splits))
        if not needs[-1].layouts:
            raise UserError(f"{name} has only test pairs. Name it as a target, and train on another data set.")
    rows, departures = read_all(needs, "This run", "Name the targets without it, such as paws,pit.")
    return {name: {split: _pairs(found) for split, found in own.items()} for name, own in rows.items()}, departures


def _pairs(rows: list[Example]) -> Pairs:
    for row in rows:
        if row.label not in ("0", "1"):
            raise damaged(row.where, f"the label {row.label!r} is neither 0 nor 1")
    return pairs_of(rows)


def describe(names: Sequence[str] = ()) -> str:
    """Say what is on disk for these entries, or for all but the suites, and how to get what is missing."""
    *own, cache = data_folders()
    paragraphs = [[f"LIGHTNING_OOD_DATA: {own[0] if own else 'not set'}", f"Downloads go to:    {cache}"]]
    manual: dict[str, Need] = {}
    for name in names or [name for name in CATALOGUE if name not in {*REDUCED, *OPEN_INTENT, *OPEN_SET}]:
        if name not in CATALOGUE:
            raise unknown("benchmark", name, CATALOGUE)
        entry = CATALOGUE[name]
        if isinstance(entry, Listed):
            kind = f"OOD: {', '.join(entry.ood) or 'hidden'}"
        else:
            kind = "sentence pairs" if isinstance(entry, PairSet) else "an open-set task"
        found = [(need, need.locate()) for need in entry.needs]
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
