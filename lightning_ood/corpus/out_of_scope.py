"""Rows that show a guard what to reject, and the labels that mark them."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from lightning_ood.corpus.examples import Example, checked_label
from lightning_ood.corpus.spellings import label_key
from lightning_ood.errors import UserError, unknown
from lightning_ood.texts import fault_of

# What Rasa, Dialogflow, Lex, Watson, Haptik and the public data sets call the texts that have no class.
_RESERVED = re.compile(
    r"oos|ood|irrelevant|offtopic|outof(scope|domain|distribution)|nonodesdetected|no(match|intent)"
    r"|(default|nlu|amazon\.?)?fallback(intent)?"
)
# Some mean the same by these, but for others they are real classes, as `none` is beside `toxic`.
_AMBIGUOUS = {"other", "others", "none", "unknown"}

log = logging.getLogger(__name__)


class OutOfScope(NamedTuple):
    """The labels that mark a row as out of scope, as strings, and the rows that have one."""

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


def named_labels(given: Any, argument: str = "out_of_scope_label") -> list[str] | None:
    """As `label_names`, but None stays None. When fitting, an empty list says that every label is a class."""
    return None if given is None else label_names(given, argument)


def out_of_scope_labels(labels: Iterable[str | None], named: Collection[str] | None) -> list[str]:
    """Return the `named` labels, and those of `labels` that mean the same. If `named` is an empty list, there are none.

    A label means out of scope if it is named or reserved, in any spelling, or if it lies under such a label.

    >>> out_of_scope_labels(["greet", "other", "NLU_fallback", "Chitchat/weather"], ["chitchat"])
    ['Chitchat/weather', 'NLU_fallback', 'chitchat']
    """
    if named is not None and not named:
        return []
    found = (label for label in set(labels) if label and (lies_under(label, named or ()) or _is_reserved(label)))
    return sorted({*(named or ()), *found})


def lies_under(label: str, names: Iterable[str]) -> bool:
    """Return whether `label` is one of `names` in any spelling, or is `NAME/MORE`, as Rasa writes a sub-intent."""
    key = label_key(label)
    return any(key == name or key.startswith(f"{name}/") for name in map(label_key, names))


def _is_reserved(label: str) -> bool:
    return bool(_RESERVED.fullmatch(label_key(label.partition("/")[0])))


def set_apart(rows: Iterable[Example], labels: Collection[str]) -> tuple[list[Example], OutOfScope]:
    """Return the rows that have a class, and those whose label is among `labels`."""
    inside, outside = list[Example](), list[Example]()
    for row in rows:
        (outside if row.class_name in labels else inside).append(row)
    return inside, OutOfScope(sorted(labels), outside)


def rows_to_calibrate_on(rows: Sequence[Example], classes: Collection[str], outside: Collection[str]) -> list[Example]:
    """Return the rows that have no label, or one of the `classes`. Without classes, any label but those `outside`."""
    labels = {row.class_name for row in rows if row.class_name is not None}
    strange = labels - set(classes) if classes else set(out_of_scope_labels(labels, outside or None))
    kept, (_, dropped) = set_apart(rows, strange)
    if keys := {row.key for row in dropped if not fault_of(row.text)}:  # A log may have a text again, unlabelled.
        kept = [row for row in kept if row.label is not None or fault_of(row.text) or row.key not in keys]
    if dropped and not kept:
        first = dropped[0]
        cause = unknown("label", str(first.label), sorted(classes)) if classes else f"{first.label!r} is out of scope."
        raise UserError(
            f"{first.where}: {cause} No other row is in scope either, so there is nothing to calibrate on. If the "
            "labels mean something else, leave them out."
        )
    if dropped:
        counts = Counter(row.class_name for row in dropped).most_common(5)
        listed = ", ".join(f"{name!r:.40} ({count})" for name, count in counts)
        log.warning("%d row(s) do not calibrate, because their label is not in scope: %s.", len(dropped), listed)
    return kept


def tell_of_unnamed(labels: Iterable[str], named: Collection[str]) -> None:
    """Say which out-of-scope labels were recognised without being named, in case one is a real class."""
    if found := [label for label in labels if not lies_under(label, named)]:
        listed = ", ".join(f"{label!r:.40}" for label in found[:5])
        log.warning(
            "Rows labelled %s are taken as out of scope. For a real class, set out_of_scope_label to [].", listed
        )


def warn_of_ambiguous(classes: Iterable[str | None]) -> None:
    """Warn of each class whose name may or may not mean out of scope."""
    for name in sorted(name for name in set(classes) if name and label_key(name) in _AMBIGUOUS):
        log.warning(
            "%r looks like a label for out-of-scope texts, but may be a real class, and is learnt as one. To have such "
            "texts rejected, name it as the out_of_scope_label.",
            name,
        )
