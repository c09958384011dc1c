"""The language model behind the `ppl` detector (Arora et al., 2021)."""

from typing import ClassVar

import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

from lightning_ood.data.base import Batch
from lightning_ood.encoders.language import CausalModel
from lightning_ood.encoders.passes import FeatureSource
from lightning_ood.modules.base import TextModule
from lightning_ood.scoring.views import LM_LOSS


class LanguageModel(TextModule):
    """Fine-tunes a causal language model on in-distribution texts, with a rate that falls linearly to zero.

    Args:
        backbone: The name of a model on huggingface.co, or a folder written by `save_pretrained`.
        lr: The learning rate at the first step.
        max_length: Texts are cut at this many tokens, or at the model's limit if that is less.
    """

    source_names = ("lm",)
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

    def batch_loss(self, batch: Batch) -> Tensor:
        totals, counts = self.global_batch(batch, *self.network(self.training_tokens(batch["texts"])))
        return totals.sum() / counts.sum().clamp_min(1)

    def summarise(self, values: Tensor, labels: Tensor) -> dict[str, float]:
        """The mean over texts of each one's loss a token."""
        return {"loss": float(values.mean())}

    def sources(self) -> dict[str, FeatureSource]:
        return {"lm": self.network}

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimiser = torch.optim.AdamW(self.parameters(), lr=self.lr, eps=1e-8, weight_decay=0, fused=self.fuses)
        schedule = get_linear_schedule_with_warmup(optimiser, 0, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
