"""Texts with their labels, as splits and as a whole corpus."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from lightning_ood.texts import Pair, copy_key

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
        classifier_given: The classifier was trained elsewhere, on texts that we do not know.
        tag_column: The column that the test split's `tags` come from.
    """

    labels: list[Label] | None = None
    calibration_given: bool = False
    calibration_skewed: bool = False
    tag_column: str | None = None
    classifier_given: bool = False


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


@dataclass(frozen=True)
class Pairs(Split):
    """`texts` are the first sentences. The label of a paraphrase is 1, and that of any other pair 0."""

    labels: list[int] = field(default_factory=list)
    seconds: list[str] = field(default_factory=list)

    @property
    def pairs(self) -> list[Pair]:
        return list(zip(self.texts, self.seconds, strict=True))

    @property
    def keys(self) -> list[tuple[int, ...]]:
        """Equal for copies of a pair, in either order."""
        return [tuple(sorted(map(copy_key, pair))) for pair in self.pairs]

    @property
    def content(self) -> list[object]:
        return [*super().content, self.seconds]

    def take(self, rows: Sequence[int]) -> Self:
        return replace(super().take(rows), seconds=[self.seconds[row] for row in rows])

    def of_class(self, label: int | None) -> Self:
        """With None, of both."""
        return self.take([row for row, own in enumerate(self.labels) if label in (None, own)])
