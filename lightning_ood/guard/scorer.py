"""From texts to scores and labels: the part of a guard that calibration does not change."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_ood.chunks import chunks_with_progress
from lightning_ood.encoders.base import EMPTY, TRUNCATED, Encoder, EncoderError
from lightning_ood.encoders.devices import FREE_THE_GPU, OutOfMemory, if_out_of_memory
from lightning_ood.encoders.placement import Placement
from lightning_ood.guard.neighbours import TrainingTexts
from lightning_ood.guard.plan import Plan
from lightning_ood.guard.verdicts import Verdict
from lightning_ood.heads import LinearHead
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.views import LOGITS, Features, View, encode
from lightning_ood.texts import fault_of

Collector = Callable[[Features], object]


def with_logits(features: Features, plan: Plan, head: LinearHead | None) -> Features:
    """Add the linear head's logits, if there is such a head."""
    if head is None or plan.head_view is None:
        return features
    with torch.no_grad():
        return features | {LOGITS: head(features[plan.head_view])}


@dataclass
class Scorer:
    """Gives verdicts that lack only the p-value and the decision.

    Attributes:
        encoders: By the name of the source, `pre` or `ft`. An encoder that has both names runs once.
        detector_set: Holds the one fitted detector.
    """

    plan: Plan
    encoders: dict[str, Encoder]
    head: LinearHead | None
    detector_set: DetectorSet
    placement: Placement
    training_texts: TrainingTexts | None = None
    # A tokenizer's settings and a model's mode change during a pass. Threads take turns, a chunk at a time.
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @property
    def reasons(self) -> list[str]:
        return [f"unfamiliar:{name}" for name in self.plan.part_names]

    def serve_on(self, device: torch.device) -> None:
        """Move the encoders and the detector to `device` once, so that no pass has to."""
        device = torch.empty(0, device=device).device  # Turns `cuda` into `cuda:0`, as the weights have it.
        self.placement = Placement(device, self.placement.precision, rounded_weights={})
        with if_out_of_memory(FREE_THE_GPU):
            for encoder in self.encoders.values():
                encoder.serve_on(device)
            self.detector_set.search_on(device)

    def score(self, texts: Iterable[Any], nearest: int = 0, collect: Collector | None = None) -> Iterator[Verdict]:
        """Yield a verdict for each value, text or not. A scored text has the `reason` that a rejection would give.

        Args:
            nearest: How many of the nearest training texts to add.
            collect: Is given the features of the texts that could be scored, a batch at a time and in order.
        """
        for chunk in chunks_with_progress(texts, "texts"):
            faults = list(map(fault_of, chunk))
            valid = [str(text) for text, fault in zip(chunk, faults, strict=True) if not fault]
            scored = iter(self._score_batch(valid, nearest, collect) if valid else [])
            yield from (Verdict(reason=fault) if fault else next(scored) for fault in faults)

    def _score_batch(self, texts: Sequence[str], nearest: int, collect: Collector | None) -> list[Verdict]:
        views = self.plan.views(neighbours=bool(nearest or collect))
        flags = {View(view.source, flag) for view in views for flag in (EMPTY, TRUNCATED)}
        try:
            with self._lock:
                found = encode(texts, views | flags, self.encoders, self.placement, finite=False)
        except (OutOfMemory, EncoderError):
            raise
        except ValueError:  # A model can refuse a batch for one text, as BART does for a literal end-of-text token.
            if not (half := len(texts) // 2):
                return [Verdict(reason="model_failure")]
            return self._score_batch(texts[:half], nearest, collect) + self._score_batch(texts[half:], nearest, collect)
        empty, cut = (
            _any(found[view][:, 0] > 0 for view in flags if view.output == flag) for flag in (EMPTY, TRUNCATED)
        )
        failed = _any(~found[view].isfinite().all(1) for view in views)
        if collect:
            collect({view: found[view][~(empty | failed)] for view in views})
        scored = self._verdicts({view: found[view].masked_fill(failed[:, None], 0) for view in views}, nearest)
        return [
            Verdict(reason="empty" if is_empty else "model_failure")
            if is_empty or has_failed
            else replace(verdict, truncated=is_cut)
            for verdict, is_empty, has_failed, is_cut in zip(
                scored, empty.tolist(), failed.tolist(), cut.tolist(), strict=True
            )
        ]

    def judge(self, features: Features) -> tuple[Tensor, ...]:
        """Return each row's score and the part that added most to it and, with classes, its class and confidence."""
        features = with_logits(features, self.plan, self.head)
        detection = self.detector_set.explain(self.plan.detector, features)
        if not self.plan.classes:
            return detection
        probabilities = features[LOGITS].double().softmax(1)
        return *detection, probabilities.argmax(1), probabilities.amax(1)

    def _verdicts(self, features: Features, nearest: int) -> list[Verdict]:
        scores, parts, *classification = (column.tolist() for column in self.judge(features))
        columns: dict[str, list[Any]] = {"ood_score": scores, "reason": list(map(self.reasons.__getitem__, parts))}
        if self.plan.classes:
            positions, columns["confidence"] = classification
            columns["prediction"] = [self.plan.classes[position] for position in positions]
        if nearest and self.training_texts and self.plan.neighbour_view:
            columns["neighbours"] = self.training_texts.nearest_to(features[self.plan.neighbour_view], nearest)
        return [Verdict(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def _any(flags: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(flags)).any(0)
