"""Checks on the training data, from what the head answered for each row when that row was left out."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from lightning_ood.corpus.examples import Example
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.kernel_rows import positions_of
from lightning_ood.texts import copy_key

_CLEAR_MARGIN = 0.4  # A row is probably mislabelled if another class's vote beats its own by this much.
_OVERLAP_SHARE, _OVERLAP_ROWS = 0.15, 4  # Two classes overlap if this share and number of their rows are confused.
_FEWEST_A_CLASS = 5  # With fewer rows, leaving one out says little about it.
_SHOWN = 5
_TITLES = {
    "conflict": "text(s) have more than one label",
    "mislabelled": "row(s) are probably mislabelled",
    "overlap": "pair(s) of classes overlap",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    """A likely fault in the training data.

    Attributes:
        kind: `conflict` for one text under several labels, `mislabelled` for a row that reads like another class, and
            `overlap` for two classes that are often taken for each other.
        rows: The positions of the rows among the given ones.
        labels: The labels, as strings. For a mislabelled row they are its own, and then the likelier one.
        description: The same in words.
    """

    kind: Literal["conflict", "mislabelled", "overlap"]
    rows: list[int]
    labels: list[str]
    description: str


def findings(rows: Sequence[Example], state: GuardState) -> list[Finding]:
    """Check those of `rows` that the guard was trained on. Within each kind, the clearest finding comes first."""
    conflicts = [each for each in _conflicts(rows, state) if state.knows(rows[each.rows[0]].text)]
    plan, left_out = state.scorer.plan, state.data.left_out
    if not left_out or not plan.classes:
        return conflicts
    names, positions = list(map(str, plan.classes)), positions_of(plan)
    in_conflict = {row for finding in conflicts for row in finding.rows}
    places = {(copy_key(row.text), positions.get(row.class_name or "")): at for at, row in enumerate(rows)}
    answers = [
        (margin, at, names[label], names[prediction])
        for key, label, prediction, margin in zip(*(column.tolist() for column in left_out), strict=True)
        if (at := places.get((key, label))) is not None and at not in in_conflict
    ]
    sizes = Counter(label for _, _, label, _ in answers)
    mislabelled, confused = [], defaultdict(list)
    for margin, at, label, other in sorted(answers, reverse=True):
        if label != other and sizes[label] >= _FEWEST_A_CLASS:
            confused[min(label, other), max(label, other)].append(at)
            if margin >= _CLEAR_MARGIN:
                text = f"{rows[at].where}: {rows[at].text!r:.80} has the label {label!r}, but reads like {other!r}"
                mislabelled.append(Finding("mislabelled", [at], [label, other], text))
    overlaps = []
    for (first, second), own in sorted(confused.items(), key=lambda item: -len(item[1])):
        if len(own) >= max(_OVERLAP_ROWS, _OVERLAP_SHARE * (both := sizes[first] + sizes[second])):
            text = f"{first!r} and {second!r}: {len(own)} of {both} rows are taken for the other class"
            overlaps.append(Finding("overlap", sorted(own), [first, second], text))
    return conflicts + mislabelled + overlaps


def _conflicts(rows: Sequence[Example], state: GuardState) -> list[Finding]:
    plan, copies = state.scorer.plan, defaultdict[Hashable, list[int]](list)
    for at, row in enumerate(rows):
        copies[plan.reader.key(row.text) if plan.reader else row.key].append(at)
    conflicts = []
    for own in copies.values():
        first = {str(rows[at].label): at for at in reversed(own)}
        if len(first) > 1 and not first.keys() <= set(plan.out_of_scope):
            labelled = " and ".join(f"{rows[at].label!r} ({rows[at].where})" for at in sorted(first.values())[:_SHOWN])
            conflicts.append(Finding("conflict", own, sorted(first), f"{rows[own[0]].text!r:.80} has {labelled}"))
    return conflicts


def summaries(found: Sequence[Finding], full_list: str) -> list[str]:
    """Return a paragraph for each kind of finding, which names the first few, and then what has the `full_list`."""
    paragraphs = []
    for kind, title in _TITLES.items():
        if own := [f"  {each.description}" for each in found if each.kind == kind]:
            rest = [f"  ... {full_list} lists them all."] if len(own) > _SHOWN else []
            paragraphs.append("\n".join([f"{len(own)} {title}:", *own[:_SHOWN], *rest]))
    return paragraphs


def warn_of_findings(rows: Sequence[Example], state: GuardState) -> None:
    for paragraph in summaries(findings(rows, state), "`assess` on the training rows"):
        log.warning("In the training data, %s", paragraph)
