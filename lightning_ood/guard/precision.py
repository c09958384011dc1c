"""Choosing alpha from a goal for the precision of accepted answers, by Learn then Test (Angelopoulos et al., 2021)."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_ood.errors import UserError
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.calibration import Calibration, check_share
from lightning_ood.guard.outcomes import Outcomes

DEFAULT_CONFIDENCE = 0.9
_STARTING_ALPHAS = (0.9, 0.7, 0.5, 0.3, 0.1)  # Each starts a run of tests with its share of the risk.
_MOST_ROWS = 10_000_000


class Curve(NamedTuple):
    """For each alpha, from the strictest down: how many texts are accepted, and how many of those wrongly."""

    alphas: NDArray[np.float64]
    accepted: NDArray[np.int64]
    wrong: NDArray[np.int64]

    @property
    def precision(self) -> NDArray[np.float64]:
        """It is 0 where nothing is accepted."""
        return (self.accepted - self.wrong) / np.maximum(self.accepted, 1)


@dataclass(frozen=True)
class Threshold:
    """An alpha for a goal, with what it gives on the texts that chose it. A plain estimate has no `confidence`."""

    goal: float
    confidence: float | None
    alpha: float
    precision: float
    coverage: float
    texts: int

    def __str__(self) -> str:
        goal = f"{100 * self.goal:g}%"
        promise = f"Alpha {self.alpha:.3g} is the plain estimate for a precision of {goal}, and promises nothing"
        if self.confidence:
            sure = f"{100 * self.confidence:g}%"
            promise = f"At alpha {self.alpha:.3g}, precision is at least {goal}, with {sure} confidence"
        return (
            f"{promise}. It accepts {self.coverage:.1%} of these {self.texts:,} texts, and {self.precision:.1%} of "
            "those answers are right."
        )


def curve_of(outcomes: Outcomes, calibration: Calibration) -> Curve:
    """The alphas are the possible hundredths up to 0.9. They do not depend on the texts, as the tests require."""
    alphas = np.unique([calibration.at_least(hundredths / 100) for hundredths in range(91)])[::-1]
    accepted = [outcomes.p_values > alpha for alpha in alphas]
    return Curve(
        alphas, np.array([*map(np.sum, accepted)]), np.array([np.sum(each & ~outcomes.right) for each in accepted])
    )


def widest_proven(curve: Curve, goal: float, confidence: float) -> int | None:
    """Return the position of the lowest alpha whose precision is shown to be at least `goal`, if there is one.

    Each alpha has an exact binomial test. They run from strict to lenient, and a test that passes hands its level on to
    the next. Fresh level joins at each of `_STARTING_ALPHAS`, so one early failure does not end the search. This is the
    fallback procedure (Wiens, 2003): the chance that any alpha passes wrongly is at most 1 − `confidence`.
    """
    from scipy.special import bdtr

    p_values = bdtr(curve.wrong, curve.accepted, 1 - goal)
    starts = [int(np.abs(curve.alphas - start).argmin()) for start in _STARTING_ALPHAS]
    level, widest = 0.0, None
    for position, p_value in enumerate(p_values):
        level += (1 - confidence) * starts.count(position) / len(starts)
        if level and p_value <= level:
            widest = position
        else:
            level = 0
    return widest


def choose_threshold(outcomes: Outcomes, calibration: Calibration, goal: float, confidence: float | None) -> Threshold:
    """Find the widest coverage that reaches the goal on the texts that the guard was not trained on."""
    check_goal(goal, confidence)
    fresh = outcomes.take(~outcomes.known)
    if not len(fresh.rows):
        raise UserError("The guard was trained on all of these texts. Give labelled texts that it has not seen.")
    curve = curve_of(fresh, calibration)

    def at(position: int, confidence: float | None) -> Threshold:
        alpha, precision, accepted = (float(each[position]) for each in (curve.alphas, curve.precision, curve.accepted))
        return Threshold(goal, confidence, alpha, precision, accepted / len(fresh.rows), len(fresh.rows))

    if not len(reaching := np.flatnonzero(curve.precision >= goal)):
        best = at(len(curve.alphas) - 1 - int(curve.precision[::-1].argmax()), None)
        raise UserError(
            f"No threshold reaches a precision of {100 * goal:g}% on these {best.texts:,} texts. The best is "
            f"{best.precision:.1%}, with {best.coverage:.1%} accepted. Lower the goal, or `update` the guard."
        )
    plain = at(reaching[-1], None)
    if confidence is None:
        return plain
    if (proven := widest_proven(curve, goal, confidence)) is not None:
        return at(proven, confidence)
    needed = _rows_needed(curve, goal, confidence, len(fresh.rows))
    remedy = f"It needs about {needed:,} labelled texts, if not more" if needed else "The goal is too near the limit"
    raise UserError(
        f"{len(fresh.rows):,} texts are too few to show a precision of {100 * goal:g}% with {100 * confidence:g}% "
        f"confidence. {remedy}. {plain} To take that estimate, give confidence=None or --confidence none."
    )


def check_goal(goal: float, confidence: float | None) -> None:
    check_share("precision", goal, example=0.95)
    if confidence is not None:
        check_share("confidence", confidence, example=0.9)


def _rows_needed(curve: Curve, goal: float, confidence: float, rows: int) -> int | None:
    """Grow the sample, with the same shares of accepted and wrong answers, until some alpha passes."""
    factor = 1.0
    while rows * (factor := 1.1 * factor) < _MOST_ROWS:
        accepted, wrong = np.floor(curve.accepted * factor), np.ceil(curve.wrong * factor)
        grown = Curve(curve.alphas, accepted.astype(int), np.minimum(wrong, accepted).astype(int))
        if widest_proven(grown, goal, confidence) is not None:
            return math.ceil(rows * factor / 10) * 10
    return None


def with_threshold(state: GuardState, threshold: Threshold) -> GuardState:
    calibration = Calibration(state.calibration.scores, state.calibration.guarantee, threshold.alpha)
    return GuardState(state.scorer, calibration, replace(state.data, ancestors=state.lineage))
