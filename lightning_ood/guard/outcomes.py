"""What a guard answers for labelled texts, beside the truth. Assessing, comparing and tuning all start here."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_ood.corpus.examples import Example
from lightning_ood.errors import UserError, unknown
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.kernel_rows import in_guards_terms

log = logging.getLogger(__name__)


class Outcomes(NamedTuple):
    """One entry for each text in every column.

    Attributes:
        rows: The position among the given rows.
        labels: As the guard spells them.
        outside: Whether the text is out of scope.
        strange: Whether it counts as out of scope only because the guard does not know its label.
        right: Whether it is in scope and gets its label, accepted or not.
        known: Whether the guard was trained or validated on it.
        scores: A text that cannot be scored has the highest score of all, and the p-value 0.
    """

    rows: NDArray[np.int64]
    labels: NDArray[np.object_]
    outside: NDArray[np.bool_]
    strange: NDArray[np.bool_]
    right: NDArray[np.bool_]
    known: NDArray[np.bool_]
    predictions: NDArray[np.object_]
    confidence: NDArray[np.object_]
    scores: NDArray[np.float64]
    p_values: NDArray[np.float64]

    def take(self, chosen: NDArray[Any]) -> "Outcomes":
        return Outcomes(*(column[chosen] for column in self))

    def handled_rightly(self, alpha: float) -> NDArray[np.bool_]:
        """An in-scope text has to be accepted with its label, and an out-of-scope one rejected."""
        return np.where(self.p_values > alpha, self.right, self.outside)


def outcomes_of(
    state: GuardState,
    rows: Sequence[Example],
    out_of_scope: Collection[str],
    beside: GuardState | None = None,
    warn: bool = True,
) -> Outcomes:
    """Score the rows. A label that the guard does not know is out of scope for it, like those that are named.

    Args:
        beside: A guard that this one is compared with. Both need the same truth, so its labels count as known too.
    """
    plan = both = state.scorer.plan
    if beside:
        other = beside.scorer.plan
        both = replace(
            plan,
            classes=[*(plan.classes or []), *(other.classes or [])],
            out_of_scope=[*plan.out_of_scope, *other.out_of_scope],
        )
    rows, named = in_guards_terms(rows, both, out_of_scope or None)
    classes = {str(label) for label in both.classes or []}
    expected = {*classes, *named}
    strange = Counter(str(row.label) for row in rows if classes and row.class_name not in expected)
    if strange.total() == len(rows):
        raise UserError(
            f"{rows[0].where}: {unknown('label', str(rows[0].label), sorted(classes))} No other row has a label that "
            "the guard knows either. Check the labels, or name them as out_of_scope_label."
        )
    if strange and warn:
        listed = ", ".join(f"{name!r:.40} ({count})" for name, count in strange.most_common(5))
        log.warning(
            "%d row(s) count as out of scope, because the guard does not know their labels: %s%s",
            *(strange.total(), listed, ", ..." if len(strange) > 5 else "."),
        )
    outside_labels = {*strange, *named}
    outside = np.array([row.class_name in outside_labels for row in rows])
    verdicts = list(state.scorer.score([row.text for row in rows]))
    right = [
        not plan.classes or str(each.prediction) == row.class_name for each, row in zip(verdicts, rows, strict=True)
    ]
    scores = np.array([each.ood_score for each in verdicts], float)
    unscored = np.isnan(scores)
    scores[unscored] = 1 + 2 * np.abs(scores[~unscored]).max(initial=0)
    return Outcomes(
        rows=np.arange(len(rows)),
        labels=np.array([row.label for row in rows], object),
        outside=outside,
        strange=np.array([row.class_name in strange for row in rows]),
        right=np.array(right) & ~outside & ~unscored,
        known=np.array([state.knows(row.text) for row in rows]),
        predictions=np.array([each.prediction for each in verdicts], object),
        confidence=np.array([each.confidence for each in verdicts], object),
        scores=scores,
        p_values=np.where(unscored, 0, state.calibration.p_values(scores)),
    )
