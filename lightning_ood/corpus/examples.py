"""A user's rows, checked, and their labels as classes."""

import datetime
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from unicodedata import normalize

from lightning_ood.corpus.splits import Corpus, Label, Split
from lightning_ood.errors import UserError, unknown
from lightning_ood.texts import FAULTS, fault_of, is_missing

MAX_CLASSES = 10_000

log = logging.getLogger(__name__)


class Example(NamedTuple):
    """`where` starts a message about the row, as in `tickets.csv, line 7`."""

    where: str
    text: str
    label: Label | None = None
    group: str | None = None
    tag: str | None = None

    @property
    def class_name(self) -> str | None:
        """What labels are compared by, so that 3 in one file is "3" in another."""
        return None if self.label is None else str(self.label)


def checked_text(text: Any, where: str) -> str:
    if fault := fault_of(text):
        raise UserError(f"{where}: {FAULTS[fault]}. Mend the row or delete it.")
    return str(text)


def checked_label(value: Any, where: str) -> Label:
    """`value` as JSON can hold it, without surrounding spaces."""
    value = value.value if isinstance(value, Enum) else value
    if getattr(value, "ndim", None) == 0:  # One number of an array or a tensor.
        value = value.item()
    if is_missing(value):
        raise UserError(f"{where}: the row has no label. Fill it in or delete the row.")
    if isinstance(value, str | datetime.date | datetime.time | Decimal) and not fault_of(str(value)):
        return str(value).strip()
    if not isinstance(value, int | float) or abs(value) == float("inf"):
        raise UserError(f"{where}: {value!r:.60} cannot be a label. Give each row one string or number.")
    return value


def cell_text(value: Any) -> str | None:
    return None if is_missing(value) else str(value).strip()


def classes_of(examples: Sequence[Example]) -> dict[str, Label]:
    """Each class's name and its label as first written, sorted by name."""
    classes: dict[str, Label] = {}
    spellings: dict[str, str] = {}
    for example in examples:
        if example.label is None or (name := str(example.label)) in classes:
            continue
        classes[name] = example.label
        if (
            other := spellings.setdefault(re.sub(r"(?<=\d)\.0+$", "", normalize("NFKC", name).casefold()), name)
        ) != name:
            log.warning("%s: %r and %r are two classes. If they are one, spell them alike.", example.where, name, other)
        if len(classes) > MAX_CLASSES:
            raise UserError(
                f"{example.where}: over {MAX_CLASSES:,} different labels, which is the limit. Check that the label "
                "column holds classes, and not ids or free text."
            )
    return dict(sorted(classes.items()))


def split_of(examples: Iterable[Example], classes: Sequence[str]) -> Split:
    """With no `classes`, a split without labels."""
    positions = {name: position for position, name in enumerate(classes)}
    texts, labels, tags = [], [], []
    for example in examples:
        if positions and example.class_name not in positions:
            raise UserError(
                f"{example.where}: no training row has the label {example.label!r}. Correct it, add training rows, "
                "or name it in --data.holdout_classes to count its texts as out of scope."
            )
        texts.append(example.text)
        labels.append(positions.get(example.class_name or "", 0))
        tags.append(example.tag or "")
    return Split(texts, labels if positions else None, tags if any(tags) else None)


def with_classes(corpus: Corpus, classes: Sequence[str]) -> Corpus:
    """`corpus` under a given classifier's own classes, which its labels name in any letter case, or number."""
    corpus = replace(corpus, origin=replace(corpus.origin, labels=None, classifier_given=True))
    if corpus.classes == list(classes):
        return corpus
    numbers = [str(position) for position in range(len(classes))]
    readings = [(classes, corpus.classes), ([*map(str.casefold, classes)], [*map(str.casefold, corpus.classes)])]
    for own, written in [*readings, (numbers, corpus.classes)]:
        if set(written) <= set(own):
            moved = [own.index(name) for name in written]
            break
    else:
        problem = unknown("label", min(set(corpus.classes) - set(classes)), classes)
        raise UserError(f"The data does not fit the classifier. {problem} Use those, their numbers or no labels.")
    splits: dict[str, Any] = {
        name: replace(split, labels=[moved[label] for label in split.labels])
        for name, split in corpus.splits.items()
        if split.labels
    }
    return replace(corpus, classes=list(classes), **splits)
