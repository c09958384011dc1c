"""A user's Python lists as a corpus."""

from collections.abc import Iterable
from typing import Any

from lightning_ood.corpus.examples import Example, cell_text, checked_label, checked_text
from lightning_ood.corpus.own import own_corpus
from lightning_ood.corpus.splits import Corpus
from lightning_ood.errors import UserError
from lightning_ood.texts import as_column


def corpus_of(
    texts: Iterable[Any], labels: Iterable[Any] | None, groups: Iterable[Any] | None, calibration: Any, seed: int
) -> Corpus:
    """Check and split the arguments of `Guard.fit`."""
    train = _examples(texts, "texts")
    if labels is not None:
        values = enumerate(_column(labels, "labels", len(train)))
        train = [train[row]._replace(label=checked_label(value, f"labels[{row}]")) for row, value in values]
    if groups is not None:
        values = enumerate(_column(groups, "groups", len(train)))
        train = [train[row]._replace(group=cell_text(value)) for row, value in values]
    given = {"train": train} | ({} if calibration is None else {"calibration": _examples(calibration, "calibration")})
    return own_corpus(given, "`texts`", seed, with_test=False)


def _examples(texts: Iterable[Any], name: str) -> list[Example]:
    placed = ((f"{name}[{row}]", text) for row, text in enumerate(as_column(texts, name)))
    if not (examples := [Example(where, checked_text(text, where)) for where, text in placed]):
        raise UserError(f"`{name}` is empty. Give a list of texts.")
    return examples


def _column(values: Iterable[Any], name: str, rows: int) -> list[Any]:
    if len(column := list(as_column(values, name))) != rows:
        raise UserError(f"There are {rows} texts and {len(column)} {name}. Give one for each text.")
    return column
