"""Probes during training: can a sentence's length and word order still be read from the encoder's features?"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from lightning_ood.callbacks.extraction import as_rows, shared_pass
from lightning_ood.callbacks.periodic import PeriodicEvaluation, rough_tokens
from lightning_ood.catalogue import senteval
from lightning_ood.corpus.probes import Task, derive, sentences_of
from lightning_ood.corpus.splits import Split
from lightning_ood.encoders.passes import Values
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError, unknown
from lightning_ood.probing import CLASSIFIERS, chance
from lightning_ood.scoring.views import View, encode
from lightning_ood.texts import as_column

_VIEW = View("ft", "last_cls")
_DEFAULT_SIZE, _SMALLEST_DEFAULT, _MIN_SIZE = 2000, 240, 60
_TOKEN_SHARE = 0.2  # Probing both tasks once may cost this share of the training split's tokens.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProbeSettings:
    """Settings of the probes SentLen and BShift, which run before training and after each epoch.

    Args:
        size: Sentences for each task, or `all`. If unset, 240 to 2000, so that probing once reads about a fifth as
            many tokens as the training split has. 0 turns probing off.
        source: `senteval` reads or downloads SentEval's files, and `derived` makes the tasks from the training texts.
            `auto` takes the first of these that works.
        classifier: `logistic` regression, or `senteval` for SentEval's grid of 36 networks.
    """

    size: int | Literal["all"] | None = None
    source: Literal["auto", "senteval", "derived"] = "auto"
    classifier: Literal["logistic", "senteval"] = "logistic"

    def __post_init__(self) -> None:
        if isinstance(self.size, int) and self.size != 0 and self.size < _MIN_SIZE:
            raise UserError(f"probe.size is {self.size}. Give at least {_MIN_SIZE}, or 0 to turn probing off.")


class Prober(PeriodicEvaluation):
    """Logs `probe/<task>` and `probe/<task>_chance`. It does nothing until rank 0 has called `prepare`."""

    prefixes = ("probe/",)

    def __init__(self, settings: ProbeSettings, every_n_steps: int | None) -> None:
        super().__init__(every_n_steps)
        self.settings = settings
        self.tasks: dict[str, Task] = {}

    def prepare(self, train: Split, max_length: int, source: str | None = None) -> dict[str, Any] | None:
        """Choose the sentences, and return what a run records about them. `source` overrides the setting."""
        if self.settings.size == 0:
            return None
        published = _senteval(source or self.settings.source, "--probe.size 0" if source else "--probe.source derived")
        sentences = [] if published else sentences_of(train.texts)

        def tasks(size: int) -> dict[str, Task]:
            return {name: task.sample(size) for name, task in published.items()} or derive(sentences, size)

        self.tasks = tasks(10**9 if self.settings.size == "all" else self.settings.size or _DEFAULT_SIZE)
        if not self.tasks:
            log.info("No probes: the training texts have too few short sentences with spaces between their words.")
            return None
        if self.settings.size is None:
            cost = sum(rough_tokens(split, max_length) for task in self.tasks.values() for split in task)
            budget = max(task.size for task in self.tasks.values()) * _TOKEN_SHARE * rough_tokens(train, max_length)
            self.tasks = tasks(min(max(int(budget / cost), _SMALLEST_DEFAULT), _DEFAULT_SIZE))
        return {
            "source": "senteval" if published else "derived",
            "classifier": self.settings.classifier,
            "sizes": {name: dict(zip(task._fields, map(len, task), strict=True)) for name, task in self.tasks.items()},
        }

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.tasks = trainer.strategy.broadcast(self.tasks)

    def features_of(self, module: Any, texts: list[str], placement: Placement, label: str) -> Tensor:
        return encode(texts, [_VIEW], module.sources(), placement, label)[_VIEW]

    def measure(self, module: Any, placement: Placement, step: int) -> dict[str, float]:
        metrics = {}
        for name, task in self.tasks.items():
            texts = [text for split in task for text in split.texts]
            features = self.features_of(module, texts, placement, f"Probing {name}")
            if placement.rank == 0:
                parts = features.to(placement.device).split(list(map(len, task)))
                labels = [torch.tensor(split.labels, device=placement.device) for split in task]
                metrics[f"probe/{name}"] = CLASSIFIERS[self.settings.classifier](*zip(parts, labels, strict=True))
                metrics[f"probe/{name}_chance"] = chance(labels[-1])
        return metrics


class ProbeTracker(Prober):
    """Probes any LightningModule before training and after each epoch. It has no effect on training.

    It logs `probe/<task>` for SentLen and BShift, and `probe/<task>_chance`. Both reach `trainer.callback_metrics`.

    Args:
        encode: Takes the module and a list of texts, and returns a row of features for each.
        texts: The tasks are made from these, such as your training texts. Without them SentEval's are downloaded.
        size: Sentences for each task, or `all`.
        classifier: `logistic` regression, or `senteval` for SentEval's grid of 36 networks.
        every_n_steps: Also probe after every so many optimiser steps.
        batch_size: How many texts `encode` gets at once.
    """

    def __init__(
        self,
        encode: Callable[[Any, list[str]], Any],
        texts: Iterable[str] | None = None,
        *,
        size: int | Literal["all"] = _DEFAULT_SIZE,
        classifier: Literal["logistic", "senteval"] = "logistic",
        every_n_steps: int | None = None,
        batch_size: int = 64,
    ) -> None:
        if classifier not in CLASSIFIERS:
            raise unknown("classifier", classifier, CLASSIFIERS)
        super().__init__(ProbeSettings(size, "senteval" if texts is None else "derived", classifier), every_n_steps)
        self._encode, self._batch_size = encode, batch_size
        self._texts = [] if texts is None else list(as_column(texts, "texts"))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self.settings.size != 0:  # Every rank makes the same tasks, and a download is locked.
            if not self._texts:
                _senteval("senteval", "Giving ProbeTracker your `texts`")
            if not self.prepare(Split(self._texts), max_length=0):
                raise UserError("The texts have too few short sentences to make probes of. Give more, or none.")

    def features_of(self, module: Any, texts: list[str], placement: Placement, label: str) -> Tensor:
        def compute(batch: list[str]) -> Values:
            return {"features": as_rows(self._encode(module, batch), "What `encode` returns")}

        batches = [texts[start : start + self._batch_size] for start in range(0, len(texts), self._batch_size)]
        return shared_pass(module, batches, compute, placement, label)["features"]


def _senteval(source: str, remedy: str) -> dict[str, Task]:
    """Return SentEval's tasks, or none if they are to be derived. A damaged file on disk is always an error."""
    if source == "derived":
        return {}
    try:
        paths = senteval.on_disk() or senteval.download()
    except UserError as error:
        if source == "senteval":
            raise UserError(f"{error} {remedy} does without it.") from error
        log.info("SentEval's files could not be downloaded, so the probes are derived from the training texts.")
        return {}
    return {task: senteval.read(task, path) for task, path in paths.items()}
