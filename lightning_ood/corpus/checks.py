"""Checks on data and names that may come from a user's code."""

import re
from collections.abc import Collection
from numbers import Integral

from lightning_ood.corpus.splits import ID_SPLITS, Corpus, Split
from lightning_ood.errors import UserError


def check_name(kind: str, name: object, taken: Collection[str]) -> None:
    """Names of OOD sets and detectors become file names, columns and log keys."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w+.-]{0,99}", name):
        raise UserError(f"{name!r} cannot name {kind}. Use up to 100 letters, digits and _, or + . - after the first.")
    if name.lower() in {other.lower() for other in taken}:
        raise UserError(f"{name!r} cannot name {kind}, because that name is in use. Choose another.")


def check_ood_name(name: object, others: Collection[str]) -> None:
    check_name("an OOD set", name, [*ID_SPLITS, "ood", *others])


def checked_corpus(corpus: Corpus, source: str) -> Corpus:
    """`corpus` in built-in types, which is all that checkpoints and JSON can hold."""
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
    ood = {name: splits.pop(name) for name in corpus.ood}
    return Corpus(classes=classes, ood=ood, departures=list(corpus.departures), origin=corpus.origin, **splits)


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
                f"{where}, row {row}: the label {label!r} is no position in `classes` (0 to {num_classes - 1})."
            )
    return Split(texts, [int(label) for label in split.labels], split.tags)
