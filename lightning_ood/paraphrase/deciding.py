"""From the models' values to probabilities and decisions that suit a target. `docs/paraphrase.md` has the method."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit, logit
from scipy.stats import ks_2samp

from lightning_ood.errors import UserError
from lightning_ood.paraphrase.formulas import ROLES, SWITCH, Calibration, Numbers

BLEND = "blend"
FEWEST_PAIRS = 20  # Fewer say too little about their target.
FAR = 0.5  # A target with a greater shift is unlike the source.
_MOST_SOURCE_PAIRS = 2000

Values = Mapping[str, Numbers]  # By role, with a number for each pair.


class Settings(NamedTuple):
    """What `python -m benchmarks.deciding` chose on three targets. It also says how they do on a target left out.

    Attributes:
        far: The weights of the classifier, IDP and OODP, each in units of its spread on the source, for a far target.
        gain: How quickly they take over from the source's own weights as the target moves away.
        share_shrinkage: How far a far target's estimated share is moved to the source's share.
        label_penalty: How many labelled pairs' worth of evidence it takes to move the weights.
    """

    far: tuple[float, float, float] = (2, 1, 1)
    gain: float = 4
    share_shrinkage: float = 1
    label_penalty: float = 2


_CHOSEN = Settings()


def checked_share(share: object) -> float:
    if not isinstance(share, Real) or not 0 < float(share) < 1:
        raise UserError(f"share is {share!r}. Give the expected share of paraphrases, between 0 and 1, such as 0.3.")
    return float(share)


def signals(values: Values) -> Numbers:
    """Return the scores of the classifier, IDP and OODP without its constant, as three columns."""
    return np.stack([values["classifier"], values["negative"] - values["positive"], -values["positive"]], axis=1)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """How pairs are decided, in the plain values that are stored.

    Attributes:
        weights: With `bias`, they turn a pair's `signals` into the log-odds of a paraphrase.
        threshold: The log-odds above which a pair is a paraphrase.
        share: Of paraphrases in the target.
        share_from: `given`, `labelled`, `estimated`, or `assumed` if it is mostly the source's.
        shift: How far the target is from the source, from 0 to 1. It is None for a predictor without the source's
            pairs, whose weights rank pairs but give no true log-odds.
        pairs: How many pairs it was made from.
    """

    weights: list[float]
    bias: float
    threshold: float
    share: float
    share_from: str
    shift: float | None
    pairs: int

    @property
    def is_informed(self) -> bool:
        return self.share_from in ("given", "labelled")

    @property
    def summary(self) -> str:
        origin = "assumed from the training data" if self.share_from == "assumed" else self.share_from
        return f"with the blend, for a share of paraphrases of {self.share:.0%} ({origin})"

    def log_odds(self, values: Values) -> Numbers:
        return signals(values) @ np.array(self.weights) + self.bias

    def scores(self, values: Values) -> Numbers:
        return self.log_odds(values) - self.threshold


class Source:
    """The values and labels of the source's validation pairs, from which every probability starts."""

    def __init__(self, columns: Mapping[str, Any], settings: Settings = _CHOSEN) -> None:
        step = math.ceil(len(columns["label"]) / _MOST_SOURCE_PAIRS)
        kept = np.sort(np.argsort(columns["label"], kind="stable")[::step])
        self.columns = {name: np.asarray(columns[name], float)[kept] for name in (*ROLES, "label")}
        self.labels, self.settings = self.columns["label"], settings
        self.share = float((self.labels.sum() + 0.5) / (len(self.labels) + 1))
        self._signals = signals(self.columns)
        self._lines: dict[str, tuple[float, float]] = {}
        self._spread = self._signals.std(0).clip(1e-9)

    def stored(self) -> dict[str, list[float]]:
        return {name: column.tolist() for name, column in self.columns.items()}

    @cached_property
    def _own_weights(self) -> Numbers:
        weights = _logistic((self._signals - self._signals.mean(0)) / self._spread, self.labels)[:-1]
        return weights / np.abs(weights).sum().clip(1e-9)

    def log_odds(self, method: str, scores: Values, calibration: Calibration) -> Numbers:
        """Return a method's log-odds, by a line that is fitted on the source. GAPX has one for each branch."""
        if method == "gapx":
            classifier, gap = (self.log_odds(branch, scores, calibration) for branch in ("classifier", "gap"))
            return np.where(scores["unfamiliarity"] < SWITCH, classifier, gap)
        if method not in self._lines:
            self._lines[method] = self._line(calibration.columns(self.columns)[method])
        slope, bias = self._lines[method]
        return slope * scores[method] + bias

    def _line(self, scores: Numbers) -> tuple[float, float]:
        """Platt's scaling. A score that is useless or reversed on the source gets a tiny positive slope."""
        centre, spread = scores.mean(), max(scores.std(), 1e-9)
        slope, bias = _logistic(((scores - centre) / spread)[:, None], self.labels)
        slope = max(slope, 1e-3) / spread
        return float(slope), float(bias - slope * centre)

    def rule_for(self, target: Values, share: float | None = None, labels: Numbers | None = None) -> Rule:
        """Return the blend for a sample of a target. Any `labels` are NaN for each pair that has none."""
        found = signals(target)
        shift = self.shift(target["distribution"])
        far = np.array(self.settings.far) / sum(self.settings.far)
        direction = ((1 - shift) * self._own_weights + shift * far) / self._spread
        slope, bias = self._line(self._signals @ direction)
        weights = slope * direction
        if share:
            share_from = "given"
        elif labels is not None:
            share, share_from = float((np.nansum(labels) + 1) / (np.isfinite(labels).sum() + 2)), "labelled"
        else:
            share = self._estimated_share(found @ weights + bias, shift)
            share_from = "assumed" if shift > FAR or len(found) < FEWEST_PAIRS else "estimated"
        bias += _offset_for(found @ weights + bias, share, self.share)
        if labels is not None:
            known, centre = np.isfinite(labels), found.mean(0)
            rows, start = (found[known] - centre) / self._spread, found[known] @ weights + bias
            change = _logistic(rows, labels[known], start, self.settings.label_penalty / 4)  # A pair's variance is 1/4.
            weights = weights + change[:-1] / self._spread
            bias += change[-1] - centre @ (change[:-1] / self._spread)
            if share_from == "given":
                bias += _offset_for(found @ weights + bias, share, self.share)
        return Rule(
            weights=weights.tolist(),
            bias=float(bias),
            threshold=_best_threshold(found @ weights + bias),
            share=share,
            share_from=share_from,
            shift=shift,
            pairs=len(found),
        )

    def for_share(self, log_odds: Numbers, share: float) -> tuple[float, float]:
        """Return what to add to one method's log-odds to suit `share`, and the threshold after that."""
        offset = _offset_for(log_odds, share, self.share)
        return offset, _best_threshold(log_odds + offset)

    def shift(self, losses: Numbers) -> float:
        """The Kolmogorov-Smirnov distance between the two samples of D, beyond what chance explains, times the gain."""
        if len(losses) < FEWEST_PAIRS:
            return 0.0
        own = self.columns["distribution"]
        chance = 1.36 * math.sqrt(1 / len(own) + 1 / len(losses))
        return float(np.clip(self.settings.gain * (ks_2samp(own, losses, method="asymp").statistic - chance), 0, 1))

    def _estimated_share(self, log_odds: Numbers, shift: float) -> float:
        """Near the source, maximum likelihood finds it (Saerens et al., 2002). Far from it, that runs off to 0 or 1."""
        if len(log_odds) < FEWEST_PAIRS:
            return self.share
        near = self.share
        for _ in range(100):
            expected = expit(log_odds + logit(near) - logit(self.share)).sum()
            near = (expected + 2 * self.share) / (len(log_odds) + 2)
        far = (1 - self.settings.share_shrinkage) * expit(log_odds).mean() + self.settings.share_shrinkage * self.share
        return float((1 - shift) * near + shift * far)


def with_share(rule: Rule, target: Values, share: float) -> Rule:
    """Keep a stored rule's weights, which labels may have taught, and fit the rest to another share."""
    log_odds = rule.log_odds(target)
    offset = _offset_for(log_odds, share, rule.share)
    threshold = _best_threshold(log_odds + offset)
    return replace(rule, bias=rule.bias + offset, threshold=threshold, share=share, share_from="given")


def rule_without_source(target: Values, share: float) -> Rule:
    """For a predictor that kept no validation pairs: the far weights in the target's own units, cut at the share."""
    found = signals(target)
    weights = (np.array(_CHOSEN.far) / found.std(0).clip(1e-9)).tolist()
    rule = Rule(weights=weights, bias=0, threshold=0, share=share, share_from="given", shift=None, pairs=len(found))
    return replace(rule, threshold=float(np.quantile(rule.log_odds(target), 1 - share)))


def _offset_for(log_odds: Numbers, share: float, before: float) -> float:
    """Return what to add to log-odds that suit the share `before`, for their probabilities to average `share`."""
    if len(log_odds) < FEWEST_PAIRS:  # Their mean says little, so Bayes' rule alone moves them.
        return float(logit(share) - logit(before))
    reach = np.abs(log_odds).max() + abs(logit(share)) + 1
    return float(brentq(lambda offset: expit(log_odds + offset).mean() - share, -reach, reach))


def _logistic(rows: Numbers, labels: Numbers, start: Numbers | float = 0.0, penalty: float = 1.0) -> Numbers:
    """Return the weights, and last the bias, that a logistic regression adds to the log-odds `start`."""
    rows = np.c_[rows, np.ones(len(rows))]
    penalties = np.r_[np.full(rows.shape[1] - 1, penalty), 0.01]

    def loss(weights: Numbers) -> tuple[float, Numbers]:
        log_odds = start + rows @ weights
        value = (np.logaddexp(0, log_odds) - labels * log_odds).sum() + penalties @ weights**2 / 2
        return value, rows.T @ (expit(log_odds) - labels) + penalties * weights

    return np.asarray(minimize(loss, np.zeros(rows.shape[1]), jac=True, method="L-BFGS-B", tol=1e-12).x)


def _best_threshold(log_odds: Numbers) -> float:
    """Return the threshold with the best macro F1 that these probabilities expect, halfway between two values."""
    if len(log_odds) < FEWEST_PAIRS:
        return 0.0
    levels, counts = np.unique(log_odds, return_counts=True)
    below, missed = np.r_[0, counts.cumsum()], np.r_[0, (counts * expit(levels)).cumsum()]
    total, paraphrases = below[-1], missed[-1]
    f1 = (paraphrases - missed) / (total - below + paraphrases) + (below - missed) / (below + total - paraphrases)
    return float((np.r_[levels[0] - 1, levels] + np.r_[levels, levels[-1] + 1])[f1.argmax()] / 2)
