"""GAPX's arithmetic: scores from the four models' values, and the fit of λ and C on held-out pairs."""

import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.special import expit

from lightning_ood.errors import UserError

log = logging.getLogger(__name__)

Numbers = NDArray[np.float64]

# The four models. For each pair they give the losses L₊, L₋ and D, and the logit of a paraphrase.
ROLES = ("positive", "negative", "distribution", "classifier")
METHODS = ("idp", "oodp", "gap", "gapx", "classifier")
SWITCH = 0.9  # From this λ up, GAPX uses GAP's score instead of the classifier's.
_M = 1000  # The paper's scale for the classifier's score.


def scores_of(values: Mapping[str, Numbers], unfamiliarity: Numbers, c: float) -> dict[str, Numbers]:
    """Return each method's scores, which are above 0 for a paraphrase, from the models' values, λ and C."""
    positive, negative, logits = values["positive"], values["negative"], values["classifier"]
    gap = (1 - unfamiliarity) * negative + unfamiliarity * c - positive
    return {
        "idp": negative - positive,
        "oodp": c - positive,
        "gap": gap,
        "gapx": np.where(unfamiliarity < SWITCH, _M * (expit(logits) - 0.5), gap),
        "classifier": logits,
    }


def needed_by(method: str, unfamiliarity: Numbers) -> dict[str, NDArray[np.bool_]]:
    """Return, for each model except the distribution model, a mask of the pairs whose score depends on it."""
    classified = (unfamiliarity < SWITCH) if method == "gapx" else np.full(len(unfamiliarity), method == "classifier")
    skips_negative = (
        (unfamiliarity == 1) if method in ("gap", "gapx") else np.full(len(unfamiliarity), method == "oodp")
    )
    return {"classifier": classified, "positive": ~classified, "negative": ~classified & ~skips_negative}


_FEWEST_VALUES = 10  # A Weibull's four parameters need this many distinct values.


@dataclass(frozen=True)
class Calibration:
    """The fitted λ and C, in the plain values that are stored.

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
        """Return λ for each loss D: the share of the source's pairs whose D is at most as high."""
        if self.weibull:
            with np.errstate(over="ignore"):
                return np.asarray(stats.exponweib.cdf(losses, *self.weibull))
        assert self.sample
        return np.searchsorted(self.sample, losses, side="right") / len(self.sample)

    def columns(self, values: Mapping[str, Numbers]) -> dict[str, Numbers]:
        """Return the values of all four models, then λ and each method's scores."""
        unfamiliarity = self.unfamiliarity(values["distribution"])
        return {**values, "unfamiliarity": unfamiliarity, **scores_of(values, unfamiliarity, self.c)}


def calibrate(losses: Numbers, c: float, c_from: str) -> Calibration:
    """Fit λ to `losses`, the values of D on the source's validation pairs."""
    if weibull := fit_weibull(losses):
        return Calibration(c, c_from, weibull, None)
    log.warning("No Weibull distribution fits the %d validation pairs, so λ is their empirical CDF.", len(losses))
    return Calibration(c, c_from, None, sorted(losses.tolist()))


def fit_weibull(losses: Numbers) -> list[float] | None:
    """Fit by maximum likelihood. The search can fail silently, so a curve far from the data gives None."""
    if len(np.unique(losses)) < _FEWEST_VALUES:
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
    """Return the C with OODP's best macro F1, halfway between two values of L₊. Among ties, the middle one wins.

    >>> choose_c(np.array([1.0, 2.0, 4.0, 5.0]), [1, 1, 0, 0])
    3.0
    """
    levels, ranks, counts = np.unique(positive, return_inverse=True, return_counts=True)
    total, paraphrases = len(labels), sum(labels)
    predicted, true_positives = np.r_[0, counts.cumsum()], np.r_[0, np.bincount(ranks, weights=labels).cumsum()]
    true_negatives = total - paraphrases - (predicted - true_positives)
    f1 = true_positives / (predicted + paraphrases) + true_negatives / (2 * total - predicted - paraphrases)
    best = np.flatnonzero(np.isclose(f1, f1.max(), rtol=0, atol=1e-12))
    cuts = (np.r_[levels[0] - 1, levels] + np.r_[levels, levels[-1] + 1]) / 2
    return float(cuts[best[len(best) // 2]])


def checked_c(c: object) -> float:
    if not isinstance(c, Real) or not math.isfinite(c):
        raise UserError(f"C is {c!r}. Give a number, such as 3: the loss per token below which a pair is a paraphrase.")
    return float(c)
