"""The labelled features that a guard is built from, and keeps."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.corpus.splits import Corpus, Split
from lightning_ood.encoders.base import Encoder
from lightning_ood.errors import UserError
from lightning_ood.guard.calibration import Guarantee
from lightning_ood.scoring.views import Features
from lightning_ood.texts import copy_key, rows_not_seen

SPLITS = ("train", "validation", "calibration")
NO_GROUP = -1
NAMES = -2  # The group of the class names, which are never left out.
COLUMNS = ("keys", "labels", "groups", "requests", "emphasis", "is_sentence", "scores")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledFeatures:
    """One split, without its texts. A guard that reads a text in several ways has a row for each, side by side.

    Attributes:
        keys: The `copy_key` of each text, by which the same text is recognised later.
        labels: The position of each text's class, if that is known.
        groups: For a kernel head, which training rows are left out when a row is scored: those with its number.
        requests: For a kernel head, a key that is equal for texts with the same request, however they are wrapped.
        emphasis: For a kernel head, the least weight of each training row. Rows that `update` added have one.
        is_sentence: For a kernel head, whether the row is a single sentence, and not the whole text or a part of it.
        scores: What a kernel head last gave a validation or calibration row without having learnt it, or else NaN.
    """

    features: Features
    keys: Tensor
    labels: Tensor | None = None
    groups: Tensor | None = None
    requests: Tensor | None = None
    emphasis: Tensor | None = None
    is_sentence: Tensor | None = None
    scores: Tensor | None = None

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def columns(self) -> dict[str, Tensor]:
        return {name: values for name in COLUMNS if (values := getattr(self, name)) is not None}

    def take(self, rows: Tensor | slice) -> "LabelledFeatures":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return LabelledFeatures({view: values[rows] for view, values in self.features.items()}, **columns)

    def __add__(self, other: "LabelledFeatures") -> "LabelledFeatures":
        features = {view: torch.cat([values, other.features[view]]) for view, values in self.features.items()}
        columns = {name: torch.cat([values, other.columns[name]]) for name, values in self.columns.items()}
        return LabelledFeatures(features, **columns)

    @classmethod
    def of(cls, split: Split, features: Features) -> "LabelledFeatures":
        return cls(features, keys_of(split.texts), torch.tensor(split.labels) if split.labels else None)


class LabelChanges(NamedTuple):
    """Of the texts that two guards were `compared` on: how many gain the right label, and how many lose it."""

    compared: int
    mended: int
    broken: int


class LeftOut(NamedTuple):
    """What a kernel head answers for each validation text when it has not seen that text. Labels are positions.

    Attributes:
        margins: By how much the prediction's vote beats the label's, in the reading of the text where that is least.
    """

    keys: Tensor
    labels: Tensor
    predictions: Tensor
    margins: Tensor

    @property
    def right(self) -> dict[int, bool]:
        return dict(zip(self.keys.tolist(), (self.labels == self.predictions).tolist(), strict=True))

    def changes_since(self, earlier: "LeftOut") -> LabelChanges:
        now, before = self.right, earlier.right
        changes = [now[key] - before[key] for key in now.keys() & before.keys()]
        return LabelChanges(len(changes), changes.count(1), changes.count(-1))


@dataclass(frozen=True)
class GuardData:
    """All that a guard knows of its texts.

    Attributes:
        splits: By their names in `SPLITS`. Without `calibration`, `validation` serves for it too. A guard that was
            saved in format 1 has no splits.
        guarantee: How far the calibration texts can be trusted to be like fresh ones.
        seen: The sorted keys of the texts that may not calibrate this guard: the training and validation texts. If
            the guard is unverified or its calibration is skewed, the calibration and test texts are included too.
        texts: The training texts without their copies, if the user asked to keep them.
        left_out: None unless the guard has a kernel head.
        ancestors: The fingerprints of the guards that this one was made from, step by step. The last is its parent.
        rows_not_kept: How many training rows an earlier release dropped from `train`. It kept at most 30,000.
        unchecked: Until the guard is built, the keys of the given calibration texts that have no label of a class.
    """

    splits: Mapping[str, LabelledFeatures]
    guarantee: Guarantee
    seen: Tensor
    texts: list[str] | None = None
    left_out: LeftOut | None = None
    ancestors: tuple[str, ...] = ()
    rows_not_kept: int = 0
    unchecked: Tensor | None = None

    @property
    def parent(self) -> str | None:
        return self.ancestors[-1] if self.ancestors else None


def guard_data(corpus: Corpus, features: Mapping[str, Features], encoder: Encoder, keep_texts: bool) -> GuardData:
    """Pair the splits of `corpus` with their features. Without a calibration split, validation stands in for it."""
    held_out = "calibration" if corpus.calibration else "validation"
    rows = calibration_rows(corpus.train, corpus.validation, corpus.calibration)
    splits = {name: LabelledFeatures.of(corpus.splits[name], features[name]) for name in ("train", "validation")}
    splits["calibration"] = LabelledFeatures.of(
        corpus.splits[held_out].take(rows), {view: values[rows] for view, values in features[held_out].items()}
    )
    origin = corpus.origin
    guarantee: Guarantee = "exact"
    if origin.classifier_given and not origin.calibration_given:
        guarantee = "unverified"
    elif not corpus.calibration or origin.calibration_skewed:
        guarantee = "approximate"
    seen = [splits["train"].keys, splits["validation"].keys]
    if guarantee == "unverified" or origin.calibration_skewed:
        # Recalibrating on these same texts must not make the guarantee exact.
        seen += [splits["calibration"].keys, keys_of(corpus.test.texts)]
    train = corpus.train
    if unreadable := encoder.unreadable_rows(train.texts):
        readable = _rows_without(unreadable, corpus)
        train, splits["train"] = train.take(readable), splits["train"].take(torch.tensor(readable))
    texts = train.take(rows_not_seen(train.texts, set())).texts if keep_texts else None
    # A given classifier may have been trained on the validation texts, which then show nothing about familiar ones.
    given = () if origin.classifier_given else origin.given_rows.get("calibration", ())
    classes = set(corpus.classes)
    unchecked = keys_of([row.text for row in given if row.class_name not in classes])
    return GuardData(splits, guarantee, torch.cat(seen).unique(), texts, unchecked=unchecked)


def _rows_without(unreadable: set[int], corpus: Corpus) -> list[int]:
    """Return the other training rows. Unreadable texts look alike, so a few would make any unknown script familiar."""
    rows = [row for row in range(len(corpus.train)) if row not in unreadable]
    lost = set(corpus.train.labels or ()) - set(corpus.train.take(rows).labels or ())
    if lost or not rows:
        which = f" of the class {corpus.classes[min(lost)]!r}" if lost else ""
        raise UserError(
            f"The tokenizer knows no part of any training text{which}. Choose a backbone that knows their script, such "
            "as `multilingual`, or remove those rows."
        )
    log.warning(
        "The tokenizer knows no part of %d training text(s), such as lone emoji. The guard does not take them for "
        "familiar. To have them accepted, choose a backbone that knows them, such as `multilingual`.",
        len(unreadable),
    )
    return rows


def calibration_rows(train: Split, validation: Split, calibration: Split | None) -> list[int]:
    """Return the rows of `calibration`, or else of `validation`, whose texts are in no earlier split or row."""
    seen = set(map(copy_key, train.texts))
    fresh = rows_not_seen(validation.texts, seen)
    return rows_not_seen(calibration.texts, seen) if calibration else fresh


def check_calibration_texts(corpus: Corpus) -> None:
    if not (rows := calibration_rows(corpus.train, corpus.validation, corpus.calibration)):
        held_out = "calibration" if corpus.calibration else "validation"
        raise UserError(f"Every {held_out} text was also trained or validated on. Give separate texts for that.")
    if corpus.calibration and (repeated := len(corpus.calibration) - len(rows)):
        log.warning("%d calibration text(s) are left out: they are copies, or are trained or validated on.", repeated)


def keys_of(texts: Sequence[str]) -> Tensor:
    """A long text stands here once for each of its parts, and is hashed only once."""
    return torch.tensor(list(map(cache(copy_key), texts)), dtype=torch.long)
