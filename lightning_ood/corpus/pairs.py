"""Labelled sentence pairs: reading a user's files, and keeping the training source apart from the test targets."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_ood.corpus.examples import Example, pairs_of, read_examples
from lightning_ood.corpus.pair_labels import PAIR_LABELS
from lightning_ood.corpus.sampling import cap_splits
from lightning_ood.corpus.splits import Pairs
from lightning_ood.errors import UserError
from lightning_ood.tables import ReadOptions
from lightning_ood.tables.hub import open_source
from lightning_ood.tables.table import Table

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PairCorpus:
    """All the pairs of one experiment.

    Attributes:
        validation: The source's pairs that λ is fitted on, and that choose C unless there is `calibration`.
        targets: Test sets by name, the source's own first.
    """

    train: Pairs
    validation: Pairs
    calibration: Pairs | None = None
    targets: dict[str, Pairs]
    departures: list[str] = field(default_factory=list)

    @property
    def test(self) -> Pairs:
        return next(iter(self.targets.values()))

    @property
    def held_out(self) -> dict[str, Pairs]:
        """The splits that a trained model scores, by name."""
        calibration = {} if self.calibration is None else {"calibration": self.calibration}
        return {"validation": self.validation, **calibration, **self.targets}

    @property
    def splits(self) -> dict[str, Pairs]:
        return {"train": self.train, **self.held_out}


def prepared(corpus: PairCorpus, caps: Mapping[str, int | None], seed: int, source: str, listed: bool) -> PairCorpus:
    """Remove pairs that splits share, apply the caps and check the labels. Messages call the training data `source`.

    A `listed` data set keeps the training pairs that are also test pairs, as it does in the paper.
    """
    splits, departures = corpus.splits, list(corpus.departures)
    tested = {key for target in corpus.targets.values() for key in target.keys}
    rows = [row for row, key in enumerate(corpus.validation.keys) if key not in tested]
    if shared := len(corpus.validation) - len(rows):  # Test pairs must not choose C or fit λ.
        splits["validation"] = corpus.validation.take(rows)
        departures.append(f"{shared} validation pair(s) left out, since they are also test pairs")
    chosen_on = {key for name in ("validation", "calibration") if name in splits for key in splits[name].keys}
    rows = [row for row, key in enumerate(corpus.train.keys) if key not in chosen_on]
    if dropped := len(corpus.train) - len(rows):
        splits["train"] = corpus.train.take(rows)
        departures.append(f"{dropped} training pair(s) left out, since they are also for validation or calibration")
    rows = [row for row, key in enumerate(splits["train"].keys) if listed or key not in tested]
    if leaked := len(splits["train"]) - len(rows):
        splits["train"] = splits["train"].take(rows)
        departures.append(f"{leaked} training pair(s) left out, since they are also test pairs")
    splits, notes = cap_splits(splits, caps, {"targets": corpus.targets, "test": list(corpus.targets)[:1]}, seed)
    departures += notes
    targets = {name: splits.pop(name) for name in corpus.targets}
    for name, split in splits.items():
        if len(set(split.labels)) < 2:
            of_train = "a test pair" if leaked else dropped and "for validation"
            apart = {"train": of_train, "validation": shared and "a test pair"}.get(name)
            raise UserError(
                f"{source}: the {len(split)} pairs of the {name} split lack the label {int(1 not in split.labels)}. "
                "Give several of both "
                f"paraphrases (1) and other pairs (0){f', and none that is also {apart}' if apart else ''}."
            )
    for name, target in targets.items():
        departures += overlaps(name, target, splits)
    return PairCorpus(targets=targets, departures=departures, **splits)


def overlaps(name: str, target: Pairs, used: Mapping[str, Pairs]) -> list[str]:
    """Return a note for each split that shares pairs with a target. Calibration pairs that do are refused."""
    notes, keys = [], target.keys
    for role, split in used.items():
        if shared := sum(map(set(split.keys).__contains__, keys)):
            notes.append(f"{shared} pair(s) of {name} are also {role} pairs")
            if role == "calibration":
                raise UserError(f"{notes[-1]}, so C would be chosen on test data. Take them out of one of the two.")
            log.warning("%s, which flatters the results.", notes[-1])
    return notes


@dataclass(frozen=True)
class PairReader:
    """Reads a user's sentence pairs. `options.text_column` is the column of first sentences."""

    options: ReadOptions
    text2_column: str
    label_column: str

    def examples(self, source: str, split: str, labelled: bool = True) -> list[Example]:
        """Read a file, or that split of a Hugging Face data set. Unless `labelled`, the labels are not read."""
        with open_source(source, self.options, [split]) as table:
            second = second_column(table, self.text2_column)
            if not labelled:
                return read_examples(table, second=second)
            label = table.column(self.label_column, "Name the column of labels, 1 or 0, with --label_column.")
            return [_with_binary_label(example) for example in read_examples(table, label, second=second)]

    def read(self, source: str, split: str, labelled: bool = True) -> Pairs:
        return pairs_of(self.examples(source, split, labelled))


def _with_binary_label(example: Example) -> Example:
    if (label := PAIR_LABELS.get(str(example.label).casefold())) is None:
        remedy = "Write 1, true or yes for a paraphrase, else 0, false or no."
        raise UserError(f"{example.where}: the label is {example.label!r:.60}. {remedy}")
    return example._replace(label=label)


def second_column(table: Table, name: str) -> str:
    """Return the column of second sentences, which must differ from that of the first."""
    column = table.column(name, "Name the column of second sentences with --text2_column.")
    if column == table.text_column:
        raise UserError(f"{table.source}: both sentences would come from {column!r}. Name two different columns.")
    return column
