"""Tracks how a model of sentence pairs does on each target while it trains."""

from typing import cast

import torch
from pytorch_lightning import LightningModule, Trainer

from lightning_ood.callbacks.periodic import PeriodicEvaluation
from lightning_ood.corpus.sampling import stratified_sample
from lightning_ood.corpus.splits import Pairs
from lightning_ood.data.pairs import PairData
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.modules.pairs import PairModule
from lightning_ood.scoring.evaluation import log_keys


class TransferTracker(PeriodicEvaluation):
    """Logs `track/<target>/<model>/<metric>` on a fixed, stratified sample. It has no effect on training.

    Args:
        size: Pairs of each target. 0 turns tracking off.
        every_n_steps: Also track after every so many optimiser steps.
    """

    def __init__(self, size: int = 200, every_n_steps: int | None = None) -> None:
        super().__init__(every_n_steps)
        if size < 0 or (every_n_steps is not None and every_n_steps < 1):
            raise UserError("track.size must be at least 0, and track.every_n_steps at least 1 or null.")
        self.size = size
        self._sample: dict[str, Pairs] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        targets = cast(PairData, trainer.datamodule).corpus.targets  # type: ignore[attr-defined]
        self._sample = {name: stratified_sample(pairs, self.size) for name, pairs in targets.items() if self.size}

    def measure(self, module: PairModule, placement: Placement, step: int) -> dict[str, float]:
        metrics = {}
        for name, sample in self._sample.items():
            values = module.network.values(sample.pairs, placement, f"Tracking {name}")
            metrics[name] = {module.variant: module.summarise(values, torch.tensor(sample.labels))}
        return log_keys("track", metrics)
