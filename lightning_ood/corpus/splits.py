"""The types that hold texts and labels, and the checks on a corpus that a user's code returns."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

from lightning_ood.errors import UserError
from lightning_ood.texts import Pair, pair_key

ID_SPLITS = ("train", "validation", "calibration", "test")

Label = str | int | float | bool


@dataclass(frozen=True)
class Split:
    """Texts and, for in-distribution data, the position of each one's class in `Corpus.classes`.

    `tags` are the values of `--data.report_column`. A run reports the guard's rejections for each value.
    """

    texts: list[str]
    labels: list[int] | None = None
    tags: list[str] | None = None

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def content(self) -> list[object]:
        """The values that identify this split when it is hashed."""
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
        given_rows: The `Example`s of each split that the user gave, before any others were cut from `train`.
        tag_column: The column that the test split's `tags` come from.
        source: What messages call the training data.
        copies: How many rows each split or OOD set has lost for being copies of other texts.
        too_few: Why no split could be cut, if so. The training rows then stand in for the missing validation and test
            splits, which only the default guard can do without.
        out_of_scope_labels: The labels whose rows are no class, but teach the guard what to reject.
        out_of_scope_rows: The `Example`s with such a label in the training and validation files.
        out_of_scope_held: Those of them that form an OOD set, which the guard that is reported on must not see.
    """

    labels: list[Label] | None = None
    calibration_given: bool = False
    calibration_skewed: bool = False
    tag_column: str | None = None
    classifier_given: bool = False
    given_rows: Mapping[str, Sequence[Any]] = field(default_factory=dict, compare=False, repr=False)
    source: str = field(default="", compare=False)
    copies: Mapping[str, int] = field(default_factory=dict)
    too_few: str | None = None
    out_of_scope_labels: Sequence[str] = ()
    out_of_scope_rows: Sequence[Any] = field(default=(), compare=False, repr=False)
    out_of_scope_held: Sequence[Any] = field(default=(), compare=False, repr=False)

    def stands_in(self, split: str) -> bool:
        """Return whether the training rows stand in for this split, so that no figure on it would be honest."""
        return bool(self.too_few) and split in ("validation", "test") and split not in self.given_rows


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

    def with_splits(self, changed: Mapping[str, Split]) -> Self:
        """Return a copy in which the named splits and OOD sets are replaced."""
        splits: dict[str, Any] = self.splits | dict(changed)
        ood = {name: splits.pop(name) for name in self.ood}
        return replace(self, ood=ood, **splits)


@dataclass(frozen=True)
class Pairs(Split):
    """Sentence pairs, whose first sentences are `texts`. A paraphrase has the label 1, and any other pair 0."""

    labels: list[int] = field(default_factory=list)
    seconds: list[str] = field(default_factory=list)

    @property
    def pairs(self) -> list[Pair]:
        return list(zip(self.texts, self.seconds, strict=True))

    @property
    def keys(self) -> list[tuple[int, ...]]:
        """A key for each pair. Copies of a pair have the same key, whichever sentence comes first."""
        return [pair_key(pair) for pair in self.pairs]

    @property
    def content(self) -> list[object]:
        return [*super().content, self.seconds]

    def take(self, rows: Sequence[int]) -> Self:
        return replace(super().take(rows), seconds=[self.seconds[row] for row in rows])

    def of_class(self, label: int | None) -> Self:
        """Return the pairs that have this label, or all pairs if it is None."""
        return self.take([row for row, own in enumerate(self.labels) if label in (None, own)])


def check_name(kind: str, name: object, taken: Collection[str]) -> None:
    """Refuse a name that is taken, or that could not serve as a file name, a column and a log key."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w+.-]{0,99}", name):
        raise UserError(f"{name!r} cannot name {kind}. Use up to 100 letters, digits and _, or + . - after the first.")
    if name.lower() in {other.lower() for other in taken}:
        raise UserError(f"{name!r} cannot name {kind}, because that name is in use. Choose another.")


def check_ood_name(name: object, others: Collection[str]) -> None:
    check_name("an OOD set", name, [*ID_SPLITS, "ood", *others])


def checked_corpus(corpus: Corpus, source: str) -> Corpus:
    """Check a user's corpus, and convert its values to built-in types so that checkpoints and JSON can hold them."""
    if not isinstance(corpus, Corpus):
        raise UserError(f"{source}.load() must return a Corpus, not {type(corpus).__name__}.")
    classes = [str(name) for name in corpus.classes]
    if len(set(classes)) < len(classes):
        raise UserError(f"{source} needs a name of its own for each class, not {classes}.")
    if not classes and getattr(corpus.train, "labels", None):
        raise UserError(f"{source} has labels but no `classes`. Give the name of each class.")
    for name in corpus.ood:
        check_ood_name(name, set(corpus.ood) - {name})
    labelled = ("train", "validation", "test") if classes else ()
    splits = {
        name: _checked_split(split, f"{source}, split {name}", len(classes) if name in labelled else None)
        for name, split in corpus.splits.items()
    }
    return replace(corpus.with_splits(splits), classes=classes, departures=list(corpus.departures))


def _checked_split(split: Split, where: str, num_classes: int | None) -> Split:
    if not isinstance(split, Split) or not len(split):
        raise UserError(f"{where}: expected a Split with at least one text.")
    for row, text in enumerate(split.texts):
        if not isinstance(text, str):
            raise UserError(f"{where}, row {row}: the text is {text!r}, not a string.")
    texts = [str(text) for text in split.texts]
    if num_classes is None:
        return Split(texts, tags=split.tags)
    if split.labels is None or len(split.labels) != len(split):
        raise UserError(f"{where}: each of its {len(split)} texts needs a label.")
    for row, label in enumerate(split.labels):
        if not isinstance(label, Integral) or not 0 <= int(label) < num_classes:
            raise UserError(
                f"{where}, row {row}: the label {label!r} is not a position in `classes` (0 to {num_classes - 1})."
            )
    return Split(texts, [int(label) for label in split.labels], split.tags)
