"""The language model behind the detectors `ppl` (Arora et al., 2021) and `likelihood_ratio`."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

from lightning_ood.data.base import Batch
from lightning_ood.encoders.language import CausalModel
from lightning_ood.encoders.passes import FeatureSource, Values
from lightning_ood.encoders.placement import Placement
from lightning_ood.modules.base import TextModule
from lightning_ood.scoring.views import LM_LOSS


class _BaseModel:
    """The model before fine-tuning, loaded only if a detector reads it. It stays out of checkpoints."""

    def __init__(self, backbone: str, max_length: int) -> None:
        self._arguments = backbone, max_length

    @cached_property
    def _model(self) -> CausalModel:
        return CausalModel(*self._arguments)

    def values(self, texts: Sequence[str], outputs: Collection[str], placement: Placement, label: str = "") -> Values:
        return self._model.values(texts, outputs, placement, label)


class LanguageModel(TextModule):
    """Fine-tunes a causal language model on in-distribution texts, with a rate that falls linearly to zero.

    Args:
        backbone: The name of a model on huggingface.co, or a folder written by `save_pretrained`.
        lr: The learning rate at the first step.
        max_length: Texts are cut at this many tokens, or at the model's limit if that is less.
    """

    source_names = ("lm", "base_lm")
    main_view = LM_LOSS
    published: ClassVar = {
        "backbone": ("gpt2",),
        "lr": (5e-5,),
        "max_length": (1024,),
        "batch_size": (8,),
        "max_epochs": (1,),
    }
    monitor = ("val/loss", "min")
    variant = "lm"
    network: CausalModel

    def __init__(self, backbone: str = "openai-community/gpt2", lr: float = 5e-5, max_length: int = 1024) -> None:
        super().__init__(backbone, lr)
        self.save_hyperparameters()
        self.network = CausalModel(backbone, max_length)
        self._base = _BaseModel(backbone, max_length)

    def batch_loss(self, batch: Batch) -> Tensor:
        totals, counts = self.global_batch(batch, *self.network(self.training_tokens(batch["texts"])))
        return totals.sum() / counts.sum().clamp_min(1)

    def summarise(self, values: Tensor, labels: Tensor) -> dict[str, float]:
        """The mean over texts of each one's loss a token."""
        return {"loss": float(values.mean())}

    def predictions(self, values: Tensor) -> dict[str, Any]:
        return {"loss": values[:, 0]}

    def sources(self) -> dict[str, FeatureSource]:
        return {"lm": self.network, "base_lm": self._base}

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimiser = torch.optim.AdamW(self.parameters(), lr=self.lr, eps=1e-8, weight_decay=0, fused=self.fuses)
        schedule = get_linear_schedule_with_warmup(optimiser, 0, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
