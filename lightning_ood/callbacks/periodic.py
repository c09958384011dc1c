"""The base of the callbacks that measure a model while it trains, without affecting it."""

from abc import ABC, abstractmethod
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_ood.corpus.splits import Corpus, Split
from lightning_ood.encoders.placement import Placement
from lightning_ood.loggers.wandb_runs import log_to_all_loggers
from lightning_ood.modules.base import BaseModule, placement_of


def corpus_of(trainer: Trainer) -> Corpus:
    return cast(Corpus, trainer.datamodule.corpus)  # type: ignore[attr-defined]


def rough_tokens(split: Split, max_length: int) -> int:
    """Estimate the tokens in one pass over `split`, at four characters per token."""
    return sum(min(len(text) // 4 + 2, max_length) for text in split.texts)


class PeriodicEvaluation(Callback, ABC):
    """Logs measurements before training, after each epoch and, if set, every so many optimiser steps."""

    def __init__(self, every_n_steps: int | None) -> None:
        self.every_n_steps = every_n_steps
        self._evaluated_step = -1

    @abstractmethod
    def measure(self, module: Any, placement: Placement, step: int) -> dict[str, float]:
        """Return the metrics to log. All ranks call it and share the encoding, but only rank 0's metrics count."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluated_step = trainer.global_step or -1
        self._evaluate(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self.every_n_steps and trainer.global_step % self.every_n_steps == 0:
            self._evaluate(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluate(trainer, pl_module)

    def _evaluate(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == self._evaluated_step:
            return
        self._evaluated_step = trainer.global_step
        module, placement = cast(BaseModule, pl_module), placement_of(trainer)
        with placement.isolated_random_state():  # A probe or a user's detector may draw random numbers.
            metrics = self.measure(module, placement, trainer.global_step)
        if metrics and trainer.is_global_zero:
            log_to_all_loggers(trainer, metrics, module.epochs_done, trainer.global_step)
        placement.wait()
