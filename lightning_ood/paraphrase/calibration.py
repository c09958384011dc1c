"""What is fitted after training, on held-out pairs: the unfamiliarity λ, and the constant C."""

import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
from scipy import stats

from lightning_ood.errors import UserError
from lightning_ood.paraphrase.formulas import Numbers, scores_of

_FEWEST = 10  # Different values, for four parameters.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    """All in plain values, as it is stored.

    Attributes:
        c_from: `validation` or `calibration` for the split that chose C, or `given`.
        weibull: α, k, μ and σ of the exponentiated Weibull of D, or None if that fit failed.
        sample: Without a Weibull, the sorted values of D that make the empirical CDF.
    """

    c: float
    c_from: str
    weibull: list[float] | None
    sample: list[float] | None

    def unfamiliarity(self, losses: Numbers) -> Numbers:
        """λ: the share of the source's pairs whose D is at most as high."""
        if self.weibull:
            with np.errstate(over="ignore"):
                return np.asarray(stats.exponweib.cdf(losses, *self.weibull))
        assert self.sample
        return np.searchsorted(self.sample, losses, side="right") / len(self.sample)

    def columns(self, values: Mapping[str, Numbers]) -> dict[str, Numbers]:
        """The values of all four models, then λ and each method's scores."""
        unfamiliarity = self.unfamiliarity(values["distribution"])
        return {**values, "unfamiliarity": unfamiliarity, **scores_of(values, unfamiliarity, self.c)}


def calibrate(losses: Numbers, c: float, c_from: str) -> Calibration:
    """`losses` are the values of D on the source's validation pairs."""
    if weibull := fit_weibull(losses):
        return Calibration(c, c_from, weibull, None)
    log.warning("No Weibull distribution fits the %d validation pairs, so λ is their empirical CDF.", len(losses))
    return Calibration(c, c_from, None, sorted(losses.tolist()))


def fit_weibull(losses: Numbers) -> list[float] | None:
    """By maximum likelihood. The search can end anywhere in silence, so a curve far from the data is a failure."""
    if len(np.unique(losses)) < _FEWEST:
        return None
    spread = losses.std()
    try:
        with warnings.catch_warnings(action="ignore"):
            fitted = stats.exponweib.fit(losses, 1, 3, loc=losses.min() - spread / 2, scale=3 * spread)
            distance = stats.kstest(losses, stats.exponweib(*fitted).cdf).statistic
    except (RuntimeError, ValueError):
        return None
    tolerated = max(0.1, 1.36 / math.sqrt(len(losses)))  # The second is Kolmogorov's 5% point.
    return list(map(float, fitted)) if np.isfinite(fitted).all() and distance <= tolerated else None


def choose_c(positive: Numbers, labels: Sequence[int]) -> float:
    """The C with OODP's best macro F1, halfway between two values of L₊. Of equally good ones, the middle one.

    >>> choose_c(np.array([1.0, 2.0, 4.0, 5.0]), [1, 1, 0, 0])
    3.0
    """
    levels, ranks, counts = np.unique(positive, return_inverse=True, return_counts=True)
    total, paraphrases = len(labels), sum(labels)
    called, right = np.r_[0, counts.cumsum()], np.r_[0, np.bincount(ranks, weights=labels).cumsum()]
    refused_rightly = total - paraphrases - (called - right)
    f1 = right / (called + paraphrases) + refused_rightly / (2 * total - called - paraphrases)
    best = np.flatnonzero(np.isclose(f1, f1.max(), rtol=0, atol=1e-12))
    cuts = (np.r_[levels[0] - 1, levels] + np.r_[levels, levels[-1] + 1]) / 2
    return float(cuts[best[len(best) // 2]])


def checked_c(c: object) -> float:
    if not isinstance(c, Real) or not math.isfinite(c):
        raise UserError(f"C is {c!r}. Give a number, such as 3: the loss a token below which a pair is a paraphrase.")
    return float(c)
