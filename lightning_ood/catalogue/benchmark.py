"""The base class of benchmarks, and the two kinds of entry in the catalogue: single texts and sentence pairs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_ood.catalogue.dataset import DataSet
from lightning_ood.catalogue.loading import Need, labelled, read_all
from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.splits import Corpus, Split


class Benchmark(ABC):
    """Subclass this, and name the subclass in `data.benchmark.class_path`, to train on data of your own.

    Attributes:
        name: What `results.json` calls the benchmark: by default the name of the class.
        metric: What the paper selects checkpoints by.
        published: Whether the GNOME paper reports on it, so that settings other than the paper's are departures.
    """

    name: str
    published: bool = False
    metric: str = "accuracy"

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    @abstractmethod
    def load(self) -> Corpus:
        """Read the data, fetching it first if need be."""


@dataclass(eq=False)
class Listed(Benchmark):
    """A benchmark made of catalogue entries. `ood` gives each OOD set's data set and split.

    An OOD set that comes from sentence pairs takes their second sentences.
    """

    name: str = field()  # Required: the class's own name, which `Benchmark` fills in, is no default.
    data_set: DataSet
    ood: Mapping[str, tuple[DataSet, str]]
    splits: Sequence[str] = ("train", "validation", "test")
    published: bool = True
    metric: str = "accuracy"

    @property
    def trains_on(self) -> str:
        """A name that is equal for benchmarks with the same training and validation splits."""
        return self.data_set.name

    @property
    def needs(self) -> list[Need]:
        """The splits that it uses of each data set, starting with the in-distribution one."""
        used = [(self.data_set, split) for split in self.splits] + list(self.ood.values())
        data_sets = {data_set.name: data_set for data_set, _ in used}
        return [Need(each, [split for owner, split in used if owner is each]) for each in data_sets.values()]

    def load(self) -> Corpus:
        return self.corpus_of(*read_all(self.needs, f"The benchmark {self.name!r}"))

    def corpus_of(self, rows: dict[str, dict[str, list[Example]]], departures: list[str]) -> Corpus:
        """Make the corpus from the rows of `needs`, by data set and split."""
        own = rows[self.data_set.name]
        classes = list(self.data_set.classes) or sorted({row.class_name for row in own["train"] if row.class_name})
        ood = {
            name: Split([row.second or row.text for row in rows[data_set.name][split]])
            for name, (data_set, split) in self.ood.items()
        }
        splits: dict[str, Any] = {split: labelled(own[split], classes) for split in self.splits}
        return Corpus(classes=classes, ood=ood, departures=departures, **splits)


@dataclass(frozen=True)
class PairSet:
    """A data set of sentence pairs. A model that is trained on it is usually tested on the pair sets `targets`."""

    data_set: DataSet
    targets: Sequence[str] = ()
    published: bool = False

    @property
    def name(self) -> str:
        return self.data_set.name

    @property
    def needs(self) -> list[Need]:
        return [Need(self.data_set, sorted({split for layout in self.data_set.layouts for split in layout.parts}))]
