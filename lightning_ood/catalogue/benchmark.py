"""What a benchmark is: labelled in-distribution splits and named OOD sets."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

ID_SPLITS = ("train", "validation", "calibration", "test")

Label = str | int | float | bool


@dataclass(frozen=True)
class Split:
    """Texts and, for in-distribution data, the position of each one's class in `Corpus.classes`.

    `tags` are the values of a column by which a guard's rejections are reported.
    """

    texts: list[str]
    labels: list[int] | None = None
    tags: list[str] | None = None

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def content(self) -> list[object]:
        """What a hash of it covers."""
        return [self.texts, self.labels]

    def take(self, rows: Sequence[int]) -> Self:
        labels = None if self.labels is None else [self.labels[row] for row in rows]
        tags = None if self.tags is None else [self.tags[row] for row in rows]
        return replace(self, texts=[self.texts[row] for row in rows], labels=labels, tags=tags)


@dataclass(frozen=True)
class Origin:
    """What a guard needs to know about a user's own data.

    Attributes:
        labels: Each class as the user wrote it, which may be a number.
        calibration_given: The user set the calibration texts apart, so a given classifier has not seen them.
        calibration_skewed: The calibration texts are not independent draws from the same source as fresh ones.
        tag_column: The column that the test split's `tags` come from.
    """

    labels: list[Label] | None = None
    calibration_given: bool = False
    calibration_skewed: bool = False
    tag_column: str | None = None


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """All the texts of one benchmark.

    Attributes:
        classes: The name of each class. With none, the splits have no labels.
        train: Trains the model and fits the detectors.
        validation: Selects the checkpoint and normalises fused scores.
        test: The in-distribution side of every OOD metric.
        calibration: Held back for p-values. The papers' benchmarks have none.
        ood: Out-of-distribution sets by name.
        departures: Each way in which this data differs from the published benchmark, as a short phrase.
    """

    classes: list[str]
    train: Split
    validation: Split
    test: Split
    calibration: Split | None = None
    ood: dict[str, Split] = field(default_factory=dict)
    departures: list[str] = field(default_factory=list)
    origin: Origin = Origin()

    @property
    def splits(self) -> dict[str, Split]:
        """Every split that exists, by name: the in-distribution ones, then the OOD sets."""
        return {name: split for name in ID_SPLITS if (split := getattr(self, name)) is not None} | self.ood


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
