"""Judges a stream of pairs. If the rule depends on the pairs, the first ones wait until there are enough."""

import logging
import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from lightning_ood.errors import UserError, unknown
from lightning_ood.paraphrase.deciding import (
    BLEND,
    FAR,
    FEWEST_PAIRS,
    Rule,
    Values,
    checked_share,
    rule_without_source,
    with_share,
)
from lightning_ood.paraphrase.formulas import METHODS, ROLES, SWITCH, Numbers, checked_c, scores_of
from lightning_ood.paraphrase.storage import PredictorState

STREAM_PAIRS = 2048  # This many pairs of a pipe are read before any is decided.
_REMEMBERED = 20_000  # From then on, the rule is fitted to this many of the latest pairs.
_NO_SOURCE = (
    "This predictor is from an earlier release and kept no validation pairs. Name its run, which has them, or give "
    f"the blend a share, no labels and at least {FEWEST_PAIRS} pairs."
)

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """A predictor's answer for one pair. A value that does not exist is None.

    Attributes:
        score: Higher for a paraphrase. It is no probability, and each branch has a scale of its own.
        prediction: 1 for a paraphrase, and otherwise 0. That is a score above 0, unless one of the paper's methods is
            given a `share`.
        unfamiliarity: λ, from 0 to 1: the share of the source's pairs that are at least as familiar. It is None with a
            stored rule, and if you ask for `idp`, `oodp` or `classifier`.
        branch: What gave the score: for `gapx`, `classifier` or `gap`, and otherwise the method.
        truncated: Whether a model read only a part of the pair.
        reason: Why the pair could not be scored: `empty`, `not_text`, `too_long`, `model_failure`, and in a file
            `unreadable`.
        probability: Of a paraphrase, on one scale for all branches. On data unlike the source, trust it only with a
            `share` or after `calibrate`.
    """

    score: float | None = None
    prediction: int | None = None
    unfamiliarity: float | None = None
    branch: str | None = None
    truncated: bool = False
    reason: str | None = None
    probability: float | None = None


class Measured(NamedTuple):
    """Some pairs after the models have read them. Only those without a fault have `values` and are `cut` or not."""

    faults: list[str | None]
    values: Values
    cut: NDArray[np.bool_]


def joined(parts: Sequence[Values]) -> dict[str, Numbers]:
    return {role: np.concatenate([np.zeros(0), *(part[role] for part in parts)]) for role in ROLES}


def rule_for(state: PredictorState, values: Values, share: float | None, labels: Numbers | None = None) -> Rule:
    if state.source and state.rule and share and labels is None:
        return with_share(state.rule, values, share)
    if state.source:
        return state.source.rule_for(values, share, labels)
    if not share or labels is not None or len(values["positive"]) < FEWEST_PAIRS:
        raise UserError(_NO_SOURCE)
    return rule_without_source(values, share)


def _default_method(state: PredictorState, c: float | None, share: float | None) -> str:
    """Return the best measured method that uses what the user gave, and that the predictor can support."""
    if c is not None:
        return "gapx"
    if state.rule or share is not None:
        return BLEND
    if state.calibration.c_from != "validation":  # The user gave C, or pairs to choose it on, when training.
        return "gapx"
    return BLEND if state.source else "classifier"


class Judge:
    """Judges one call's pairs.

    Attributes:
        rule: The blend's, once it is known.
        adapts: Whether the decisions depend on the other pairs.
    """

    def __init__(self, state: PredictorState, method: str | None, c: float | None, share: float | None) -> None:
        self.method = method or _default_method(state, c, share)
        if self.method not in (*METHODS, BLEND):
            raise unknown("method", method, (*METHODS, BLEND))
        if c is not None and self.method == BLEND:
            raise UserError("The blend has no C. Leave that out, or name one of the paper's methods.")
        self.c = state.calibration.c if c is None else checked_c(c)
        self.share = None if share is None else checked_share(share)
        self.rule = state.rule if self.method == BLEND and share is None else None
        self.adapts = self.share is not None or (self.method == BLEND and not self.rule)
        if self.adapts and not state.source and (self.method != BLEND or not self.share):
            raise UserError(_NO_SOURCE)
        self.uses_lambda = self.method in ("gap", "gapx") or (self.method == BLEND and self.adapts)
        self.uses_lambda |= not method and self.method == "classifier"  # To warn of pairs that are unlike the source.
        self._is_default_blend = not method and self.method == BLEND and not state.rule and bool(state.source)
        self._has_own_c = c is not None or state.calibration.c_from != "validation"
        self._state, self._offset, self._threshold = state, 0.0, 0.0
        self._pairs = self._unfamiliar = 0
        self._latest_losses = np.zeros(0)

    def expect(self, pairs: int) -> None:
        """Take note that at most so many pairs come. If they are too few to adapt to, the default is the classifier."""
        if self._is_default_blend and pairs < FEWEST_PAIRS:
            self.method, self.adapts = "classifier", self.share is not None

    def judge(
        self, chunks: Iterable[tuple[T, Measured]], waiting: float = math.inf
    ) -> Iterator[tuple[T, list[Judgement]]]:
        """Yield each chunk's own object with its judgements. Up to `waiting` pairs are held back, on disk if many."""
        chunks, seen = iter(chunks), joined([])
        if self.adapts:
            with SpooledTemporaryFile(1 << 26) as held:
                parts, count = [], 0
                failure = None
                try:
                    while count < waiting and (chunk := next(chunks, None)):
                        pickle.dump(chunk, held)
                        parts.append(chunk[1].values)
                        count += len(chunk[1].cut)
                except UserError as error:  # The rows before it are answered first, as with any other method.
                    failure = error
                self.expect(count)
                self._adapt(seen := joined(parts))
                held.seek(0)
                for own, measured in (pickle.load(held) for _ in parts):
                    yield own, self._judgements(measured)
                if failure:
                    raise failure
        for own, measured in chunks:
            if self.adapts:
                seen = {role: column[-_REMEMBERED:] for role, column in joined([seen, measured.values]).items()}
                self._adapt(seen)
            yield own, self._judgements(measured)
        self._warn()

    def _adapt(self, values: Values) -> None:
        if not len(values["positive"]):
            return
        if self.method == BLEND:
            self.rule = rule_for(self._state, values, self.share)
        elif (source := self._state.source) and self.share:
            log_odds = source.log_odds(self.method, self._scores(values), self._state.calibration)
            self._offset, self._threshold = source.for_share(log_odds, self.share)

    def _scores(self, values: Values) -> dict[str, Numbers]:
        unfamiliarity = self._state.calibration.unfamiliarity(values["distribution"])
        return scores_of(values, unfamiliarity, self.c) | {"unfamiliarity": unfamiliarity}

    def _judgements(self, measured: Measured) -> list[Judgement]:
        columns, source = self._scores(measured.values), self._state.source
        log_odds, unfamiliarity = None, columns["unfamiliarity"]
        if self.rule:
            scores = self.rule.scores(measured.values)
            log_odds = None if self.rule.shift is None else self.rule.log_odds(measured.values)
        else:
            scores = columns.get(self.method, np.zeros(0))  # The blend lacks a rule only while there is no pair.
            if source and len(scores):
                log_odds = source.log_odds(self.method, columns, self._state.calibration) + self._offset
        by_share = self.share and not self.rule and log_odds is not None
        answers = np.asarray(log_odds) > self._threshold if by_share else scores > 0
        self._pairs += len(scores)
        if self.uses_lambda:
            self._unfamiliar += int((unfamiliarity >= SWITCH).sum())
            self._latest_losses = np.r_[self._latest_losses, measured.values["distribution"]][-_REMEMBERED:]
        judged = (
            Judgement(
                score=float(scores[row]),
                prediction=int(answers[row]),
                unfamiliarity=float(weight) if self.uses_lambda else None,
                branch=self.method if self.method != "gapx" else "classifier" if weight < SWITCH else "gap",
                truncated=bool(measured.cut[row]),
                probability=None if log_odds is None else float(expit(log_odds[row])),
            )
            for row, weight in enumerate(unfamiliarity)
        )
        return [Judgement(reason=fault) if fault else next(judged) for fault in measured.faults]

    def _warn(self) -> None:
        if self.adapts and 0 < self._pairs < FEWEST_PAIRS and not (self.rule and self._state.rule):
            log.warning(
                "%d pair(s) are too few to adapt to, so they are taken to be like the training data. For single pairs, "
                "store a rule with `lightning paraphrase calibrate`, or Predictor.calibrate.",
                self._pairs,
            )
        is_informed = self.rule.is_informed if self.rule else self.share or self._has_own_c
        if not is_informed and self._pairs >= FEWEST_PAIRS / 4 and self._is_far():
            log.warning(
                "These pairs are unlike the training data, and `%s` has neither a share nor labels for them, so the "
                "predictions are guesses. Give the expected share of paraphrases with --share (share=), or label "
                "about 50 pairs for `lightning paraphrase calibrate` and score with its result and no --method.",
                self.method,
            )

    def _is_far(self) -> bool:
        source = self._state.source
        shift = self.rule.shift if self.rule else source and source.shift(self._latest_losses)
        return 2 * self._unfamiliar > self._pairs or (shift or 0) > FAR
