"""The base of the callbacks that measure a model while it trains, without affecting it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer

from lightning_ood.corpus.splits import Corpus, Split
from lightning_ood.encoders.placement import Placement
from lightning_ood.libraries import CallbackOfEitherLightning
from lightning_ood.loggers.wandb_runs import log_to_all_loggers
from lightning_ood.modules.base import placement_of


def corpus_of(trainer: Trainer) -> Corpus:
    return cast(Corpus, trainer.datamodule.corpus)  # type: ignore[attr-defined]


def rough_tokens(split: Split, max_length: int) -> int:
    """Estimate the tokens in one pass over `split`, at four characters per token."""
    return sum(min(len(text) // 4 + 2, max_length) for text in split.texts)


def monitors(trainer: Trainer, prefixes: str | tuple[str, ...]) -> list[tuple[str, str]]:
    """Return the class and the key of each callback that monitors a key with such a start."""
    watched = [(type(each).__name__, getattr(each, "monitor", None)) for each in trainer.callbacks]  # type: ignore[attr-defined]
    return [(kind, key) for kind, key in watched if isinstance(key, str) and key.startswith(prefixes)]


@contextmanager
def _isolated_python_state() -> Iterator[None]:
    plain, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(plain)
        np.random.set_state(of_numpy)


class PeriodicEvaluation(CallbackOfEitherLightning, ABC):
    """Logs measurements before training, after each epoch and, if set, every so many optimiser steps."""

    prefixes: tuple[str, ...] = ("track/", "cka/")  # Of the keys that it logs.

    def __init__(self, every_n_steps: int | None) -> None:
        self.every_n_steps = every_n_steps
        self._evaluated_step = -1
        self._epochs_done = 0.0

    @abstractmethod
    def measure(self, module: Any, placement: Placement, step: int) -> dict[str, float]:
        """Return the metrics to log. All ranks call it and share the encoding, but only rank 0's metrics count."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluated_step = trainer.global_step or -1
        self._evaluate(trainer, pl_module, trainer.current_epoch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._epochs_done = trainer.current_epoch + (batch_idx + 1) / trainer.num_training_batches
        if self.every_n_steps and trainer.global_step % self.every_n_steps == 0:
            self._evaluate(trainer, pl_module, self._epochs_done)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A callback that monitors our figures may read them next, and they must be those of these weights."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking and monitors(trainer, self.prefixes):
            self._evaluate(trainer, pl_module, self._epochs_done)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluate(trainer, pl_module, trainer.current_epoch + 1)

    def _evaluate(self, trainer: Trainer, pl_module: LightningModule, epochs: float) -> None:
        if trainer.global_step == self._evaluated_step:
            return
        self._evaluated_step = trainer.global_step
        placement = placement_of(trainer)
        with placement.isolated_random_state(), _isolated_python_state():  # A user's code may draw random numbers.
            metrics = self.measure(pl_module, placement, trainer.global_step)
        if metrics and trainer.is_global_zero:
            log_to_all_loggers(trainer, metrics, getattr(pl_module, "epochs_done", epochs), trainer.global_step)
        for key, value in placement.gather(metrics)[0].items():  # The other ranks wait here for rank 0.
            trainer.callback_metrics[key] = torch.tensor(value, dtype=torch.float32, device=placement.device)
