"""Examples: single texts with their labels, read from a table and checked, and then collected into splits."""

import datetime
import logging
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

from lightning_ood.corpus.splits import Corpus, Label, Pairs, Split
from lightning_ood.errors import UserError, unknown
from lightning_ood.tables import Table
from lightning_ood.tables.faults import RowError, RowFaults
from lightning_ood.texts import FAULTS, copy_key, fault_of, is_missing, pair_key

MAX_CLASSES = 10_000
_FORMULA_ERRORS = {"#N/A", "#REF!", "#NAME?", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"}
_LABEL_AFTER = re.compile(r"[,;|\t]([^\W\d][\w./-]{0,60})$")
_LABEL_BEFORE = re.compile(r"([^\W\d][\w./-]{0,60})[,;|\t]\S")
_JOINED = (
    "a quote opens here and closes on a later line, and joins what look like several rows. Remove that quote. If it "
    "is one text, save the file as .xlsx or JSON Lines."
)

log = logging.getLogger(__name__)


class Example(NamedTuple):
    """One text, or one sentence pair if it has a `second`. Messages name it by `where`: `tickets.csv, line 7`."""

    where: str
    text: str
    label: Label | None = None
    group: str | None = None
    tag: str | None = None
    second: str | None = None

    @property
    def class_name(self) -> str | None:
        """The label as a string. Labels are compared in this form, so that 3 in one file is "3" in another."""
        return None if self.label is None else str(self.label)

    @property
    def key(self) -> Hashable:
        """A value that is equal for copies of this text or pair."""
        return copy_key(self.text) if self.second is None else pair_key((self.text, self.second))


def read_examples(
    table: Table,
    label: str | None = None,
    group: str | None = None,
    tag: str | None = None,
    second: str | None = None,
    needs_labels: bool = True,
    faults: RowFaults | None = None,
) -> list[Example]:
    """Read and check every row that is not blank. Each name is that of the column for that field of `Example`.

    Faulty rows are reported together. If `faults` is given, they are added to it, and the caller has to report them.
    """
    examples, found = [], faults or RowFaults()
    for row in table.filled_rows(found):
        where = table.where(row.number)
        text = found.check(checked_text, row.text, f"{where}, column {table.text_column!r}" if second else where)
        other = written = None
        if second:
            other, fault = table.text_in(row, second)
            if fault:
                found.add(where, fault.removeprefix(f"{where}: "))
            else:
                other = found.check(checked_text, other, f"{where}, column {second!r}")
        if label and (needs_labels or not is_missing(row.values[label])):
            written = found.check(checked_label, table.meant(row.values[label]), where)
        group_name, tag_name = (cell_text(row.values[column]) if column else None for column in (group, tag))
        examples.append(Example(where, text, written, group_name, tag_name, other))
    note_joined_rows(table, examples, found)
    if not faults:
        found.report()
    return examples


def note_joined_rows(table: Table, examples: Sequence[Example], faults: RowFaults) -> None:
    """Add a fault for each text whose lines are labelled rows. Two stray quotes join them, and that is valid CSV."""
    if table.typed or not table.spreadsheet:
        return
    labels = {row.class_name for row in examples}
    for row in examples:
        lines = (row.text or "").split("\n")
        for found in (list(map(_LABEL_AFTER.search, lines[:-1])), list(map(_LABEL_BEFORE.match, lines[1:]))):
            words = [match[1] for match in found if match]
            if words and len(words) == len(found) and (len(words) > 1 or words[0] in labels):
                faults.add(row.where, _JOINED)
                break


def checked_text(text: Any, where: str) -> str:
    if fault := fault_of(text):
        raise RowError(where, f"{FAULTS[fault]}. Correct the row or delete it.")
    return str(text)


def checked_label(value: Any, where: str) -> Label:
    """Return `value` as a label that JSON can hold, without surrounding spaces."""
    value = value.value if isinstance(value, Enum) else value
    if getattr(value, "ndim", None) == 0:  # One number of an array or a tensor.
        value = value.item()
    if is_missing(value):
        raise RowError(where, "the row has no label. Fill it in or delete the row.")
    if isinstance(value, str) and value.strip() in _FORMULA_ERRORS:
        raise RowError(where, "the label is the error of a spreadsheet's formula. Correct it or delete the row.")
    if isinstance(value, str | datetime.date | datetime.time | Decimal) and not fault_of(str(value)):
        return str(value).strip()
    if not isinstance(value, int | float) or abs(value) == float("inf"):
        raise RowError(where, f"{value!r:.60} cannot be a label. A text has one label: a string or a number.")
    return value


def cell_text(value: Any) -> str | None:
    return None if is_missing(value) else str(value).strip()


def classes_of(examples: Sequence[Example]) -> dict[str, Label]:
    """Map each class's name to its label as first written, sorted by name."""
    classes: dict[str, Label] = {}
    for example in examples:
        if example.label is None or (name := str(example.label)) in classes:
            continue
        classes[name] = example.label
        if len(classes) > MAX_CLASSES:
            raise UserError(
                f"{example.where}: over {MAX_CLASSES:,} different labels, which is the limit. Check that the label "
                "column holds classes, and not ids or free text."
            )
    return dict(sorted(classes.items()))


def warn_of_joined_labels(examples: Sequence[Example]) -> None:
    """Warn of labels such as `a,b` that list other classes, or that occur in another order too."""
    first = {row.class_name: row for row in reversed(examples) if row.class_name}
    parts = {name: frozenset(part.strip(" []'\"") for part in re.split("[,;|+]", name)) for name in first}
    orders = Counter(parts.values())
    known = {part for own in orders if len(own) == 1 for part in own}
    if joined := [first[name] for name, own in parts.items() if len(own) > 1 and (own <= known or orders[own] > 1)]:
        log.warning(
            "%d label(s) look like lists of labels, such as %r (%s). A text has one label, so each list becomes a "
            "class of its own. Give each of those rows its main label, or leave them out.",
            *(len(joined), joined[-1].label, joined[-1].where),
        )


def split_of(examples: Iterable[Example], classes: Sequence[str]) -> Split:
    """Collect examples into a split. If there are no `classes`, the split has no labels."""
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


def pairs_of(examples: Sequence[Example]) -> Pairs:
    """Collect sentence pairs into a split. Those with the label 1 are paraphrases."""
    labels = [int(example.class_name == "1") for example in examples]
    return Pairs([example.text for example in examples], labels, seconds=[example.second or "" for example in examples])


def with_classes(corpus: Corpus, classes: Sequence[str]) -> Corpus:
    """Relabel `corpus` with a given classifier's classes. The labels may be class names, in any case, or numbers."""
    corpus = replace(corpus, origin=replace(corpus.origin, labels=None, classifier_given=True))
    if corpus.classes == list(classes):
        return corpus
    numbers = [str(position) for position in range(len(classes))]
    readings = [(classes, corpus.classes), ([*map(str.casefold, classes)], [*map(str.casefold, corpus.classes)])]
    for own, written in [*readings, (numbers, corpus.classes)]:
        if set(written) <= set(own):
            positions = [own.index(name) for name in written]
            break
    else:
        problem = unknown("label", min(set(corpus.classes) - set(classes)), classes)
        raise UserError(f"The data does not fit the classifier. {problem} Use those, their numbers or no labels.")
    splits = {
        name: replace(split, labels=[positions[label] for label in split.labels])
        for name, split in corpus.splits.items()
        if split.labels
    }
    return replace(corpus.with_splits(splits), classes=list(classes))
