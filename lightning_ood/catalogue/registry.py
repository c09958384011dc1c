"""The benchmarks: which data set is in distribution, and which splits stand against it."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_ood.catalogue import reading
from lightning_ood.catalogue.benchmark import Benchmark, Corpus, Split
from lightning_ood.catalogue.entries.cross_task import MULTI30K, NEWSGROUPS, RTE, SNLI, TREC, WMT16
from lightning_ood.catalogue.entries.intents import CLINC, QUICKSTART, ROSTD
from lightning_ood.catalogue.entries.news import AGNEWS, NEWS_CATEGORY
from lightning_ood.catalogue.entries.sentiment import IMDB, SST2
from lightning_ood.catalogue.entries.toxicity import JIGSAW, TWITTER
from lightning_ood.catalogue.layout import DataSet
from lightning_ood.catalogue.locate import Need
from lightning_ood.errors import unknown


class Listed(Benchmark):
    """A benchmark made of catalogue entries. `ood` gives each OOD set's data set and split."""

    def __init__(
        self,
        name: str,
        data_set: DataSet,
        ood: Mapping[str, tuple[DataSet, str]],
        splits: Sequence[str] = ("train", "validation", "test"),
        published: bool = True,
        metric: str = "accuracy",
    ) -> None:
        self.name = name
        self.data_set = data_set
        self.ood = ood
        self.splits = splits
        self.published = published
        self.metric = metric

    @property
    def needs(self) -> list[Need]:
        """One for each data set, the in-distribution one first."""
        used = [(self.data_set, split) for split in self.splits] + list(self.ood.values())
        data_sets = {data_set.name: data_set for data_set, _ in used}
        return [Need(each, [split for owner, split in used if owner is each]) for each in data_sets.values()]

    def load(self) -> Corpus:
        rows, departures = reading.read_all(self.needs, f"The benchmark {self.name!r}")
        own = rows[self.data_set.name]
        classes = list(self.data_set.classes) or sorted({row.label for row in own["train"] if row.label})
        ood = {
            name: Split([row.text for row in rows[data_set.name][split]])
            for name, (data_set, split) in self.ood.items()
        }
        splits: dict[str, Any] = {split: reading.labelled(own[split], classes) for split in self.splits}
        return Corpus(classes=classes, ood=ood, departures=departures, **splits)


def _tests(*data_sets: DataSet) -> dict[str, tuple[DataSet, str]]:
    """Other data sets' test splits as OOD sets."""
    return {data_set.name: (data_set, "test") for data_set in data_sets}


def _with_own_ood(data_set: DataSet) -> Listed:
    return Listed(data_set.name, data_set, {f"{data_set.name}_ood": (data_set, "ood")})


_OTHER_TASKS = (TREC, MULTI30K, WMT16, RTE, SNLI)

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Listed("sst2", SST2, _tests(IMDB)),
        Listed("imdb", IMDB, _tests(SST2)),
        Listed("twitter", TWITTER, _tests(JIGSAW), metric="macro_f1"),
        Listed("jigsaw", JIGSAW, _tests(TWITTER), metric="macro_f1"),
        _with_own_ood(AGNEWS),
        _with_own_ood(NEWS_CATEGORY),
        _with_own_ood(ROSTD),
        _with_own_ood(CLINC),
        Listed("cross_task_sst2", SST2, _tests(NEWSGROUPS, *_OTHER_TASKS)),
        Listed("cross_task_20ng", NEWSGROUPS, _tests(SST2, *_OTHER_TASKS)),
        Listed(
            "quickstart",
            QUICKSTART,
            {name: (QUICKSTART, name) for name in ("new_intents", "other_style")},
            splits=("train", "validation", "calibration", "test"),
            published=False,
        ),
    )
}


def get_benchmark(name: str) -> Listed:
    """The benchmark of that name. Nothing is read or fetched until its `load` is called."""
    if name not in BENCHMARKS:
        raise unknown("benchmark", name, BENCHMARKS)
    return BENCHMARKS[name]
