"""From texts to scores and labels: the part of a guard that calibration does not change."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from lightning_ood.chunks import chunks, chunks_with_progress
from lightning_ood.encoders.base import EMPTY, TRUNCATED, Encoder, EncoderError
from lightning_ood.encoders.devices import FREE_THE_GPU, OutOfMemory, if_out_of_memory
from lightning_ood.encoders.placement import Placement
from lightning_ood.forking import without_forks
from lightning_ood.guard.neighbours import TrainingTexts
from lightning_ood.guard.plan import Plan
from lightning_ood.guard.verdicts import Candidate, Verdict
from lightning_ood.heads import LinearHead
from lightning_ood.kernel import KernelHead, stands_alone
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.views import HEAD_SCORE, LOGITS, Features, View, encode
from lightning_ood.texts import fault_of
from lightning_ood.wording import Readings

Collector = Callable[[Sequence[str], Features], object]


def with_logits(features: Features, plan: Plan, head: LinearHead | KernelHead | None) -> Features:
    """Add what the guard's head gives, if it has one: the logits and, from a kernel head, the score."""
    with torch.no_grad():
        if isinstance(head, KernelHead):
            logits, scores = head([features[view] for view in plan.kernel_views])
            return features | {LOGITS: logits, HEAD_SCORE: scores[:, None]}
        return features | {LOGITS: head(features[plan.head_view])} if head and plan.head_view else features


@dataclass(frozen=True)
class Extras:
    """What to do beside giving a plain verdict.

    Attributes:
        neighbours: How many of the nearest training texts to add.
        top_k: How many of the likeliest labels to add.
        collect: Is given the readings that could be scored and their features, a batch at a time.
        all_readings: Encode a text's sentences even if its verdict does not need them.
    """

    neighbours: int = 0
    top_k: int = 0
    collect: Collector | None = None
    all_readings: bool = False


_NO_EXTRAS = Extras()


@dataclass
class Scorer:
    """Gives verdicts that lack only the p-value and the decision.

    Attributes:
        encoders: By the name of the source: `pre`, `ft` or `spelling`. An encoder that has two names runs once.
        detector_set: Holds the one fitted detector.
    """

    plan: Plan
    encoders: dict[str, Encoder]
    head: LinearHead | KernelHead | None
    detector_set: DetectorSet
    placement: Placement
    training_texts: TrainingTexts | None = None
    # With an encoder that changes during a pass, threads take turns, a chunk at a time. A guard that is made from this
    # one shares the lock along with the encoders.
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def reasons(self) -> list[str]:
        return [f"unfamiliar:{name}" for name in self.plan.part_names]

    @property
    def embedding_view(self) -> View:
        """The main view of the pre-trained encoder, or of the fine-tuned one if the guard has no other."""
        source = "pre" if "pre" in self.encoders else "ft"
        return View(source, self.encoders[source].views[0])

    @without_forks()
    def serve_on(self, device: torch.device) -> None:
        """Move the encoders and the detector to `device` once, so that no pass has to."""
        device = torch.empty(0, device=device).device  # Turns `cuda` into `cuda:0`, as the weights have it.
        self.placement = Placement(device, self.placement.precision, rounded_weights={})
        with if_out_of_memory(FREE_THE_GPU):
            for encoder in self.encoders.values():
                encoder.serve_on(device)
            self.detector_set.search_on(device)

    def readings(self, text: str) -> Readings:
        return self.plan.reader.read(text) if self.plan.reader else Readings([text], [], False)

    def features(self, texts: Sequence[str], views: Iterable[View], label: str = "", finite: bool = True) -> Features:
        concurrent = all(encoder.runs_concurrently(self.placement) for encoder in self.encoders.values())
        with without_forks(), nullcontext() if concurrent else self._lock:
            return encode(texts, views, self.encoders, self.placement, label, finite)

    def score(self, texts: Iterable[Any], extras: Extras = _NO_EXTRAS) -> Iterator[Verdict]:
        """Yield a verdict for each value, text or not. A scored text has the `reason` that a rejection would give."""
        for chunk in chunks_with_progress(texts, "texts"):
            readings = [fault_of(text) or self.readings(str(text)) for text in chunk]
            read = [found for found in readings if isinstance(found, Readings)]
            scored = self._scored([text for found in read for text in found.whole], extras)
            counted = [self._readings_that_count(found, scored) for found in read]
            wanted = [found.sentences for found in read] if extras.all_readings else counted
            scored |= self._scored([text for own in wanted for text in own if text not in scored], extras)
            verdicts = (
                _most_familiar([scored[text] for text in own], found.truncated)
                for own, found in zip(counted, read, strict=True)
            )
            for found in readings:
                yield Verdict(reason=found) if isinstance(found, str) else next(verdicts)

    def _readings_that_count(self, readings: Readings, scored: Mapping[str, Verdict]) -> list[str]:
        if not readings.sentences:
            return readings.whole
        assert isinstance(self.head, KernelHead)
        score = min(_score_of(scored[text]) for text in readings.whole)
        return readings.whole if stands_alone(score, float(self.head.clearly_familiar)) else readings.all

    def _scored(self, readings: list[str], extras: Extras) -> dict[str, Verdict]:
        batches = chunks(dict.fromkeys(readings))
        return {
            text: each for batch in batches for text, each in zip(batch, self._score_batch(batch, extras), strict=True)
        }

    @without_forks()
    def _score_batch(self, texts: Sequence[str], extras: Extras) -> list[Verdict]:
        views = self.plan.views(neighbours=bool(extras.neighbours or extras.collect))
        views |= {self.embedding_view} if extras.collect else set()
        flags = {View(view.source, flag) for view in views for flag in (EMPTY, TRUNCATED)}
        try:
            found = self.features(texts, views | flags, finite=False)
        except (OutOfMemory, EncoderError):
            raise
        except ValueError:  # A model can refuse a batch for one text, as BART does for a literal end-of-text token.
            if not (half := len(texts) // 2):
                return [Verdict(reason="model_failure")]
            return self._score_batch(texts[:half], extras) + self._score_batch(texts[half:], extras)
        empty, cut = (
            _any(found[view][:, 0] > 0 for view in flags if view.output == flag) for flag in (EMPTY, TRUNCATED)
        )
        failed = _any(~found[view].isfinite().all(1) for view in views)
        if extras.collect:
            usable = ~(empty | failed)
            extras.collect(list(compress(texts, usable.tolist())), {view: found[view][usable] for view in views})
        scored = self._verdicts({view: found[view].masked_fill(failed[:, None], 0) for view in views}, extras)
        return [
            Verdict(reason="empty" if is_empty else "model_failure")
            if is_empty or has_failed
            else replace(verdict, truncated=is_cut)
            for verdict, is_empty, has_failed, is_cut in zip(
                scored, empty.tolist(), failed.tolist(), cut.tolist(), strict=True
            )
        ]

    def judge(self, features: Features) -> tuple[Tensor, ...]:
        """Return each row's score and the part that added most to it and, with classes, their probabilities."""
        features = with_logits(features, self.plan, self.head)
        detection = self.detector_set.explain(self.plan.detector, features)
        if not self.plan.classes:
            return detection
        return *detection, features[LOGITS].double().softmax(1)

    def _verdicts(self, features: Features, extras: Extras) -> list[Verdict]:
        scores, parts, *probabilities = self.judge(features)
        columns: dict[str, list[Any]] = {"ood_score": scores.tolist()}
        columns["reason"] = list(map(self.reasons.__getitem__, parts.tolist()))
        if classes := self.plan.classes:
            confidence, positions = probabilities[0].max(1)
            columns |= {"prediction": [classes[at] for at in positions.tolist()], "confidence": confidence.tolist()}
            if extras.top_k:
                ranked = (
                    each[:, : extras.top_k].tolist() for each in probabilities[0].sort(descending=True, stable=True)
                )
                columns["candidates"] = [
                    [Candidate(classes[at], value) for value, at in zip(values, order, strict=True)]
                    for values, order in zip(*ranked, strict=True)
                ]
        if extras.neighbours and self.training_texts and (view := self.plan.neighbour_view):
            columns["neighbours"] = self.training_texts.nearest_to(features[view], extras.neighbours)
        return [Verdict(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def _score_of(verdict: Verdict) -> float:
    return math.inf if verdict.ood_score is None else verdict.ood_score


def _most_familiar(verdicts: list[Verdict], truncated: bool) -> Verdict:
    best = min(verdicts, key=_score_of)
    truncated |= any(each.truncated for each in verdicts)
    return replace(best, truncated=True) if truncated and best.ood_score is not None else best


def _any(flags: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(flags)).any(0)
