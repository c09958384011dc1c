"""Rows that show a guard what to reject, and the labels that mark them."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from lightning_ood.corpus.examples import Example, checked_label

_USUAL_NAMES = re.compile(
    r"oos|ood|others?|none|unknown|irrelevant|offtopic|outof(scope|domain)|nonodesdetected|no(match|intent)"
    r"|(default|nlu|amazon)?fallback(intent)?"
)

log = logging.getLogger(__name__)


class OutOfScope(NamedTuple):
    """The labels that the user named as out of scope, as strings, and the rows that have one."""

    labels: Sequence[str] = ()
    rows: Sequence[Example] = ()


def label_names(given: Any, argument: str = "out_of_scope_label") -> list[str]:
    """Return one label, several or None as a list of strings.

    >>> label_names(None), label_names("other"), label_names([-1, " spam "])
    ([], ['other'], ['-1', 'spam'])
    """
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes) and getattr(given, "shape", None) != ()
    labels = given if several else [] if given is None else [given]
    return sorted({str(checked_label(label, f"`{argument}`")) for label in labels})


def set_apart(rows: Iterable[Example], labels: Collection[str]) -> tuple[list[Example], OutOfScope]:
    """Return the rows that have a class, and those whose label is among `labels`."""
    inside, outside = list[Example](), list[Example]()
    for row in rows:
        (outside if row.class_name in labels else inside).append(row)
    return inside, OutOfScope(sorted(labels), outside)


def looks_out_of_scope(label: str) -> bool:
    """Return whether other tools use this label for the texts that have no class.

    >>> [looks_out_of_scope(label) for label in ("Out-of-scope", "Default Fallback Intent", "other_fees")]
    [True, True, False]
    """
    return bool(_USUAL_NAMES.fullmatch(re.sub(r"[\W_]", "", label.casefold())))


def warn_of_unnamed(rows: Iterable[Example], labels: Collection[str]) -> None:
    """Warn of each class whose name suggests that it is out of scope, or is one of `labels` in another letter case."""
    named = {label.casefold() for label in labels}
    for name in sorted({row.class_name or "" for row in rows} - set(labels)):
        if looks_out_of_scope(name) or name.casefold() in named:
            log.warning(
                "%r looks like a label for out-of-scope texts, but is learnt as a class, so such texts will be "
                "accepted. To have them rejected, name it as the out_of_scope_label.",
                name,
            )
