"""The benchmarks: which data set is in distribution, and which splits stand against it."""

from collections.abc import Mapping, Sequence

from lightning_ood.catalogue import entries, reading
from lightning_ood.catalogue.benchmark import Benchmark, Corpus, Split
from lightning_ood.catalogue.layout import DataSet
from lightning_ood.catalogue.locate import Location, Need
from lightning_ood.errors import UserError, unknown


class Listed(Benchmark):
    """A benchmark made of catalogue entries. `ood` gives each OOD set's data set and split."""

    def __init__(
        self,
        name: str,
        data_set: DataSet,
        ood: Mapping[str, tuple[DataSet, str]],
        splits: Sequence[str] = ("train", "validation", "test"),
        published: bool = True,
    ) -> None:
        self.name = name
        self.data_set = data_set
        self.ood = ood
        self.splits = splits
        self.published = published

    @property
    def needs(self) -> list[Need]:
        """One for each data set, the in-distribution one first."""
        used = [(self.data_set, split) for split in self.splits] + list(self.ood.values())
        data_sets = {data_set.name: data_set for data_set, _ in used}
        return [Need(each, [split for owner, split in used if owner is each]) for each in data_sets.values()]

    def load(self) -> Corpus:
        located = self._locate()
        for need, location in located:
            reading.complete(need, location)
        rows, departures = {}, []
        for need, location in located:
            rows[need.data_set.name] = reading.read_rows(need, location)
            departures += reading.departures(need, location, rows[need.data_set.name])
        own = rows[self.data_set.name]
        classes = list(self.data_set.classes) or sorted({row.label for row in own["train"] if row.label})
        ood = {
            name: Split([row.text for row in rows[data_set.name][split]])
            for name, (data_set, split) in self.ood.items()
        }
        splits = {split: reading.labelled(own[split], classes) for split in self.splits}
        return Corpus(classes=classes, ood=ood, departures=departures, **splits)

    def _locate(self) -> list[tuple[Need, Location]]:
        """Report all that needs a manual download at once, before any download or parsing."""
        found = [(need, need.locate()) for need in self.needs]
        lines = []
        for need, location in found:
            if location is None:
                lines.append(f"{need.data_set.name} ({', '.join(need.splits)}). Fetch one of these:")
                lines += [f"  - {remedy}" for remedy in need.remedies()]
        if lines:
            raise UserError(
                "\n".join([f"The benchmark {self.name!r} lacks data that needs a manual download.", *lines])
            )
        return [(need, location) for need, location in found if location]


def _tests(*data_sets: DataSet) -> dict[str, tuple[DataSet, str]]:
    """Other data sets' test splits as OOD sets."""
    return {data_set.name: (data_set, "test") for data_set in data_sets}


def _with_own_ood(data_set: DataSet) -> Listed:
    return Listed(data_set.name, data_set, {f"{data_set.name}_ood": (data_set, "ood")})


BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Listed("sst2", entries.SST2, _tests(entries.IMDB)),
        Listed("imdb", entries.IMDB, _tests(entries.SST2)),
        _with_own_ood(entries.ROSTD),
        _with_own_ood(entries.CLINC),
        Listed(
            "quickstart",
            entries.QUICKSTART,
            {name: (entries.QUICKSTART, name) for name in ("new_intents", "other_style")},
            splits=("train", "validation", "calibration", "test"),
            published=False,
        ),
    )
}


def get_benchmark(name: str) -> Benchmark:
    """The benchmark of that name. Nothing is read or fetched until its `load` is called."""
    if name not in BENCHMARKS:
        raise unknown("benchmark", name, BENCHMARKS)
    return BENCHMARKS[name]
