"""The part of a guard that calibration does not change: models, detector and labels."""

import threading
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lightning_ood.catalogue.benchmark import Label
from lightning_ood.encoding.devices import FREE_THE_GPU, OutOfMemory, if_out_of_memory
from lightning_ood.encoding.encoder import Encoder
from lightning_ood.encoding.placement import Placement
from lightning_ood.guard import neighbours
from lightning_ood.guard.neighbours import TrainingTexts
from lightning_ood.guard.verdicts import Verdict
from lightning_ood.progress import progress
from lightning_ood.scoring.panel import Panel
from lightning_ood.scoring.views import LOGITS, Features, View, encode
from lightning_ood.texts import fault_of

_CHUNK_TEXTS, _CHUNK_CHARACTERS = 512, 1 << 22


@dataclass
class Scorer:
    """Gives verdicts that lack only the decision.

    Attributes:
        encoders: By the name of the source. An encoder that was not fine-tuned has both names, and runs once.
        panel: Holds the one fitted detector.
        part_names: What a `reason` calls each of the panel's parts.
        classes: None if the guard only detects.
        seen: The `copy_key` of each text that may not calibrate it: those that it was trained or validated on and, if
            its own calibration texts were in doubt, all that it was given.
    """

    encoders: dict[str, Encoder]
    panel: Panel
    part_names: list[str]
    classes: list[Label] | None
    placement: Placement
    seen: Tensor
    training_texts: TrainingTexts | None = None
    # A tokenizer's settings and a model's mode change during a pass. Threads take turns, a chunk at a time.
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @property
    def detector(self) -> str:
        [name] = self.panel.specs
        return name

    @property
    def views(self) -> set[View]:
        """Those that a verdict reads."""
        return self.panel.views("test") | ({LOGITS} if self.classes else set())

    @property
    def reasons(self) -> list[str]:
        return [f"unfamiliar:{name}" for name in self.part_names]

    def serve_on(self, device: torch.device) -> None:
        """Move the encoders for good, which a pass would otherwise do each time."""
        device = torch.empty(0, device=device).device  # With its number, as the weights will have it.
        self.placement = Placement(device, self.placement.precision, rounded_weights={})
        with if_out_of_memory(FREE_THE_GPU):
            for encoder in self.encoders.values():
                encoder.to(device).eval()
            self.panel.search_on(device)

    def assess(self, texts: Iterable[Any], nearest: int = 0) -> Iterator[list[Verdict]]:
        """Verdicts for any values, a chunk at a time. A scored text has the `reason` that a rejection would give."""
        total = len(texts) if isinstance(texts, Sized) else None
        with progress("Scoring" if total is None or total > _CHUNK_TEXTS else "", "texts", total) as bar:
            for chunk in _chunks(texts):
                verdicts = [Verdict(reason=fault_of(text)) for text in chunk]
                if rows := [row for row, verdict in enumerate(verdicts) if not verdict.reason]:
                    scored = self._assess([str(chunk[row]) for row in rows], nearest)
                    for row, verdict in zip(rows, scored, strict=True):
                        verdicts[row] = verdict
                bar.update(len(chunk))
                yield verdicts

    def _assess(self, texts: Sequence[str], nearest: int) -> list[Verdict]:
        views = self.views | ({neighbours.VIEW} if nearest else set())
        try:
            with self._lock:
                features = encode(texts, views, self.encoders, self.placement, finite=False)
        except OutOfMemory:
            raise
        except ValueError:  # A model can refuse a batch for one text, as BART does for a literal end-of-text token.
            if not (half := len(texts) // 2):
                return [Verdict(reason="model_failure")]
            return self._assess(texts[:half], nearest) + self._assess(texts[half:], nearest)
        with self._lock:
            lengths = {encoder: torch.tensor(encoder.lengths(texts)) for encoder in set(self.encoders.values())}
            # Invisible characters, which a tokenizer drops, are as empty as spaces.
            empty = _any(count <= encoder.tokenizer.num_special_tokens_to_add() for encoder, count in lengths.items())
        sizes = torch.tensor(list(map(len, texts)))
        cut = _any(
            (count > encoder.max_length) | (sizes > encoder.max_characters) for encoder, count in lengths.items()
        )
        failed = _any(~values.isfinite().all(1) for values in features.values())
        scored = self._from_features(
            {view: values.masked_fill(failed[:, None], 0) for view, values in features.items()}, nearest
        )
        return [
            Verdict(reason="empty" if is_empty else "model_failure")
            if is_empty or has_failed
            else replace(verdict, truncated=is_cut)
            for verdict, is_empty, has_failed, is_cut in zip(
                scored, empty.tolist(), failed.tolist(), cut.tolist(), strict=True
            )
        ]

    def _from_features(self, features: Features, nearest: int = 0) -> list[Verdict]:
        scores, parts = self.panel.explain(self.detector, features)
        columns: dict[str, list[Any]] = {
            "ood_score": scores.tolist(),
            "reason": list(map(self.reasons.__getitem__, parts.tolist())),
        }
        if self.classes:
            confidence, predictions = features[LOGITS].double().softmax(1).max(1)
            columns["prediction"] = [self.classes[position] for position in predictions.tolist()]
            columns["confidence"] = confidence.tolist()
        if nearest and self.training_texts:
            columns["neighbours"] = self.training_texts.nearest_to(features[neighbours.VIEW], nearest)
        return [Verdict(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def _any(flags: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(flags)).any(0)


def _chunks(texts: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(texts)
    while True:
        chunk, characters = [], 0
        for text in islice(rest, _CHUNK_TEXTS):
            chunk.append(text)
            characters += len(text) if isinstance(text, str) else 0
            if characters >= _CHUNK_CHARACTERS:
                break
        if not chunk:
            return
        yield chunk
