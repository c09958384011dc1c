"""Looking at a model while it trains, without any effect on it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_ood.corpus.splits import Corpus, Split
from lightning_ood.encoders.placement import Placement
from lightning_ood.loggers.wandb_runs import plot_by_epoch
from lightning_ood.modules.base import BaseModule, placement_of


def corpus_of(trainer: Trainer) -> Corpus:
    return cast(Corpus, trainer.datamodule.corpus)  # type: ignore[attr-defined]


def rough_tokens(split: Split, max_length: int) -> int:
    """About how many tokens a pass over `split` takes, at four characters a token."""
    return sum(min(len(text) // 4 + 2, max_length) for text in split.texts)


def log_to_all_loggers(trainer: Trainer, metrics: Mapping[str, float], epoch: float, steps: int) -> None:
    """Straight to the loggers, so that no checkpoint or early stop can come to depend on OOD or test data."""
    for logger in trainer.loggers:
        plot_by_epoch(logger, metrics)
        logger.log_metrics({"epoch": epoch, **metrics}, step=max(steps - 1, 0))
        logger.save()


class PeriodicEvaluation(Callback, ABC):
    """Logs a round of measurements before training, after each epoch and, if set, every so many optimiser steps."""

    def __init__(self, every_n_steps: int | None) -> None:
        self.every_n_steps = every_n_steps
        self._measured = -1  # The step of the latest round.

    @abstractmethod
    def measure(self, module: Any, placement: Placement, step: int) -> dict[str, float]:
        """Called on all ranks, which share the encoding. Rank 0's figures are logged."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measured = trainer.global_step or -1
        self._round(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self.every_n_steps and trainer.global_step % self.every_n_steps == 0:
            self._round(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._round(trainer, pl_module)

    def _round(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == self._measured:
            return
        self._measured = trainer.global_step
        module, placement = cast(BaseModule, pl_module), placement_of(trainer)
        with placement.isolated_random_state():  # A probe or a user's detector may draw random numbers.
            metrics = self.measure(module, placement, trainer.global_step)
        if metrics and trainer.is_global_zero:
            log_to_all_loggers(trainer, metrics, module.epochs_done, trainer.global_step)
        placement.wait()
