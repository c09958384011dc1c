"""What the modules for sentence pairs share, with the GAPX paper's recipe."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_ood.data.base import Batch
from lightning_ood.data.pairs import PairData
from lightning_ood.encoding.pair_models import PairModel
from lightning_ood.modules.base import BaseModule, placement_of
from lightning_ood.paraphrase.evaluation import pair_metrics

PAPER: dict[str, tuple[Any, ...]] = {"batch_size": (32,), "gradient_clip_val": (None,)}


class PairModule(BaseModule):
    """Adam at a constant rate, and the final weights are kept. By default the network's number is a logit.

    Attributes:
        variant: Also names the column of this module's values.
        label: The one class that it is trained on, or None for both.
    """

    published: ClassVar = PAPER
    network: PairModel
    label: int | None = None

    def batch_loss(self, batch: Batch) -> Tensor:
        logits, labels = self.global_batch(batch, self.network(self.network.rows(batch["pairs"])), batch["labels"])
        return binary_cross_entropy_with_logits(logits, labels.float())

    def batch_values(self, batch: Batch) -> Tensor:
        alone = replace(placement_of(self.trainer), rank=0, world_size=1)  # The batch is this rank's share already.
        return self.network.values(batch["pairs"], alone).to(self.device)

    def summarise(self, values: Tensor, labels: Tensor) -> dict[str, float]:
        loss = binary_cross_entropy_with_logits(values, labels.to(values))
        return pair_metrics(values.numpy(), labels.tolist()) | {"loss": float(loss)}

    def setup(self, stage: str) -> None:
        if isinstance(data := self.trainer.datamodule, PairData):  # type: ignore[attr-defined]
            data.label = self.label

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr, fused=self.fuses)
