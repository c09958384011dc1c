"""A benchmark from the catalogue's data sets."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_ood.catalogue import reading
from lightning_ood.catalogue.benchmark import Benchmark
from lightning_ood.catalogue.layout import DataSet
from lightning_ood.catalogue.locate import Need
from lightning_ood.corpus.splits import Corpus, Split


class Listed(Benchmark):
    """A benchmark made of catalogue entries. `ood` gives each OOD set's data set and split.

    Of sentence pairs, an OOD set takes the second sentences.
    """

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
        self.trains_on = data_set.name  # Equal for benchmarks with the same training and validation splits.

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
            name: Split([row.second or row.text for row in rows[data_set.name][split]])
            for name, (data_set, split) in self.ood.items()
        }
        splits: dict[str, Any] = {split: reading.labelled(own[split], classes) for split in self.splits}
        return Corpus(classes=classes, ood=ood, departures=departures, **splits)
