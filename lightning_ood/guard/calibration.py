"""Split-conformal p-values, and what follows from them. All of it rests on ranks among the calibration scores."""

import logging
import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightning_ood.chunks import chunks
from lightning_ood.errors import UserError
from lightning_ood.guard.verdicts import Drift

DEFAULT_ALPHA = 0.05
_BEYOND_CHANCE = 0.001

Guarantee = Literal["exact", "approximate", "unverified"]
CAVEATS: dict[Guarantee, str] = {
    "exact": "",
    "approximate": (
        "its calibration texts also served for training or validation, share a group with other texts, or lack the "
        "classes that have only one text"
    ),
    "unverified": (
        "its calibration texts have no labels and may be partly out of scope, or a given classifier may have been "
        "trained on them"
    ),
}

log = logging.getLogger(__name__)


def check_share(name: str, value: object, example: float = 0.05) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise UserError(f"{name} is {value!r}. Give a share between 0 and 1, such as {example} for {example:.0%}.")


def rows_needed(alpha: float) -> int:
    """Return the fewest calibration texts whose smallest p-value, 1 / (n + 1), is at most `alpha`.

    >>> [rows_needed(alpha) for alpha in (0.1, 0.05, 0.03, 0.001)]
    [9, 19, 33, 999]
    """
    rows = math.ceil(min(1 / alpha, 1e18)) - 1
    return rows - 1 if 1 / rows <= alpha else rows if 1 / (rows + 1) <= alpha else rows + 1


class Calibration:
    """The scores of n familiar texts that nothing was fitted on, and the guard's own `alpha` if it was tuned.

    >>> Calibration([1, 2, 2, 3], "exact").p_values([0, 2, 9]).tolist()
    [1.0, 0.8, 0.2]
    """

    def __init__(self, scores: ArrayLike, guarantee: Guarantee, alpha: float | None = None) -> None:
        self.scores = np.sort(np.asarray(scores, dtype=np.float64))
        self.guarantee = guarantee
        self.alpha = alpha

    def __len__(self) -> int:
        return len(self.scores)

    def with_scores(self, scores: ArrayLike, guarantee: Guarantee) -> "Calibration":
        """Calibrate the same scorer on other texts. A tuned alpha changes so that the threshold on the score stays.

        It can only lie at a calibration score, so it moves down to the next one.
        """
        other = Calibration(scores, guarantee)
        if self.alpha is not None and len(other):
            threshold = self.scores[len(self) - self.rejected_ranks(self.checked(None))]
            if (above := int((other.scores > threshold).sum())) == len(other):
                raise UserError("The guard's tuned threshold rejects all of these texts. Give more, and familiar ones.")
            other.alpha = (above + 1) / (len(other) + 1)
        return other

    def at_least(self, alpha: float) -> float:
        """Return `alpha`. If it is too small to reject any text, return the smallest that can, to two digits."""
        unit = 10 ** (math.ceil(math.log10(len(self) + 1)) + 1)
        return alpha if 1 / (len(self) + 1) <= alpha else -(-unit // (len(self) + 1)) / unit

    def checked(self, alpha: float | None) -> float:
        """Return `alpha` if this calibration allows it. None gives the guard's own, or the nearest allowed one."""
        if alpha is None:
            return self.at_least(self.alpha or DEFAULT_ALPHA)
        check_share("alpha", alpha)
        if (least := self.at_least(alpha)) > alpha:
            raise UserError(
                f"alpha = {alpha:g} needs at least {rows_needed(alpha)} calibration rows, and this guard has "
                f"{len(self)}, so it could reject nothing. Use an alpha of at least {least:g}, or "
                "recalibrate on more texts."
            )
        return alpha

    def ranks(self, scores: ArrayLike) -> NDArray[np.int64]:
        """Count the calibration scores that lie below each score. A tie makes a text count as more familiar."""
        return np.searchsorted(self.scores, np.asarray(scores, dtype=np.float64), side="left")

    def p_values(self, scores: ArrayLike) -> NDArray[np.float64]:
        """(1 + the number of calibration scores that are at least as high) / (n + 1)."""
        return (1 + len(self) - self.ranks(scores)) / (len(self) + 1)

    def rejected_ranks(self, alpha: float) -> int:
        """Return ⌊α (n + 1)⌋, computed so that it rounds exactly as `p_values` does."""
        return int((np.arange(1, len(self) + 1) / (len(self) + 1) <= alpha).sum())

    def interval(self, alpha: float, level: float = 0.95) -> tuple[float, float]:
        """Where the long-run rejection rate lies: it is Beta(l, n + 1 − l), with l = ⌊α (n + 1)⌋ (Vovk, 2012)."""
        from scipy.special import betaincinv

        self.checked(alpha)
        check_share("level", level)
        rejected = self.rejected_ranks(alpha)
        low, high = betaincinv(rejected, len(self) + 1 - rejected, [(1 - level) / 2, (1 + level) / 2])
        return float(low), float(high)

    def chance_of(self, rejected: ArrayLike, texts: ArrayLike, alpha: float) -> NDArray[np.float64]:
        """Return the chance that so many of that number of familiar `texts` are rejected, or more.

        It is beta-binomial, since the threshold is random too.
        """
        from scipy.stats import betabinom

        ranks = self.rejected_ranks(alpha)
        return betabinom.sf(np.asarray(rejected) - 1, texts, ranks, len(self) + 1 - ranks)

    def guarantee_from(self, scores: Sequence[float], remedy: str) -> Guarantee:
        """Return how far new calibration texts can be trusted, given the `scores` of those that have no label.

        Out-of-scope texts among them would raise the threshold until most of their like pass. So they are refused if
        far more are rejected than familiar texts would be, and are `unverified` if they are less familiar as a whole.
        """
        alpha = self.at_least(DEFAULT_ALPHA)
        rejected = self.p_values(scores) <= alpha
        count, texts = int(rejected.sum()), len(rejected)
        if count > 2 * alpha * texts and self.chance_of(count, texts, alpha) <= _BEYOND_CHANCE:
            raise UserError(
                f"The guard rejects {count:,} of the {texts:,} unlabelled calibration texts, where it would reject "
                f"about {alpha:.0%} of familiar ones. If some are out of scope, a guard that is calibrated on them "
                f"accepts most such texts. {remedy}"
            )
        return "unverified" if scores and self.drift(scores, alpha=0.01, min_effect=0.1).alarm else "exact"

    def summary(self) -> str:
        low, high = self.interval(alpha := self.checked(None))
        return (
            f"{len(self)} calibration texts. At alpha {alpha:g} it rejects {low:.2%} to {high:.2%} of familiar texts "
            "in the long run (95% interval)."
        )

    def warn(self, of_guarantee: bool = True) -> None:
        if of_guarantee and (caveat := CAVEATS[self.guarantee]):
            log.warning(
                "The guard's false-alarm rate is %s: %s. Recalibrate it on fresh, labelled texts.",
                self.guarantee,
                caveat,
            )
        if len(self) < (needed := rows_needed(DEFAULT_ALPHA)):
            log.warning(
                "With %d calibration texts, alpha must be at least %g, which is this guard's default. The usual %g "
                "needs %d.",
                *(len(self), self.checked(None), DEFAULT_ALPHA, needed),
            )

    def drift(self, scores: Iterable[float | None], alpha: float, min_effect: float) -> Drift:
        """The one-sided, two-sample Kolmogorov–Smirnov test of a batch's m scores against the n of calibration.

        The effect size is its statistic D. Smirnov's p-value, exp(−2 D² mn / (m + n)), stays limited by n however
        large the batch is. Only a count for each rank is held, so every batch takes the same memory.
        """
        check_share("alpha", alpha)
        if min_effect != 0:
            check_share("min_effect", min_effect)
        n = len(self)
        counts, rows = np.zeros(n + 1, dtype=np.int64), 0
        for chunk in chunks(scores):
            np.add.at(counts, self.ranks([score for score in chunk if score is not None]), 1)
            rows += len(chunk)
        if not (m := int(counts.sum())):
            raise UserError(f"None of the batch's {rows} rows has a text that can be scored. Give some texts.")
        effect = max(0, int((np.arange(1, n + 1) * m - counts.cumsum()[:n] * n).max())) / (m * n)
        p_value = math.exp(-2 * effect**2 * m * n / (m + n))
        return Drift(
            alarm=bool(p_value <= alpha and effect >= min_effect),
            effect_size=effect,
            p_value=p_value,
            alpha=float(alpha),
            min_effect=float(min_effect),
            scored=m,
            unscored=rows - m,
            calibration_size=n,
        )
