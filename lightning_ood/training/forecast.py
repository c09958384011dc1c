"""A rough estimate of how long a run will take on a CPU."""

import time

import torch
from pytorch_lightning import Trainer
from torch import nn

from lightning_ood.callbacks.periodic import rough_tokens
from lightning_ood.callbacks.tracking import passes
from lightning_ood.data.text import TextData
from lightning_ood.modules.base import TextModule
from lightning_ood.scoring.detector_set import DetectorSet

_EFFICIENCY = 0.7  # The share of the plain matrix-multiply rate that a transformer reaches.


def operations(trainer: Trainer, module: TextModule, data: TextData, detector_set: DetectorSet) -> float:
    """Estimate a run's floating-point operations with nothing cached: per weight and token, 2 forward, 4 backward."""
    corpus, model = data.corpus, module.network.model
    tokens = {name: rough_tokens(split, module.network.max_length) for name, split in corpus.splits.items()}
    tables = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Embedding))
    weights = sum(weights.numel() for _, weights in model.named_parameters(remove_duplicate=False)) - tables

    steps = -(-len(corpus.train) // data.batch_size)
    limit = trainer.limit_train_batches
    epochs: float = 1000 if trainer.max_epochs in (None, -1) else trainer.max_epochs
    epochs *= min(1, limit / steps) if isinstance(limit, int) else limit
    if trainer.max_steps >= 0:
        epochs = min(epochs, trainer.max_steps * trainer.accumulate_grad_batches / steps)
    encoded = sum(
        count * (passes(detector_set, name) + any(view.source == "pre" for view in detector_set.views(name)))
        for name, count in tokens.items()
    )
    return float(2 * weights * (epochs * (3 * tokens["train"] + tokens["validation"]) + encoded))


def cpu_rate() -> float:
    """Measure how many operations per second this process can expect."""
    left, right = torch.ones(1024, 768), torch.ones(768, 768)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        left @ right
        times.append(time.perf_counter() - start)
    return _EFFICIENCY * 2 * left.numel() * right.shape[1] / min(times)
