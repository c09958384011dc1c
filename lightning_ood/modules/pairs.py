"""What the modules for sentence pairs share, with the GAPX paper's recipe."""

from collections.abc import Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_ood.data.base import BaseData, Batch
from lightning_ood.data.pairs import PairData
from lightning_ood.encoding.pair_models import PairModel
from lightning_ood.encoding.passes import Tokens
from lightning_ood.encoding.placement import Placement
from lightning_ood.modules.base import BaseModule
from lightning_ood.paraphrase.evaluation import pair_metrics
from lightning_ood.texts import Pair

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

    def inputs_of(self, batch: Batch) -> Sequence[Pair]:
        return batch["pairs"]

    def tokenize(self, inputs: Sequence[Pair]) -> Tokens:
        return self.network.rows(inputs)

    def training_inputs(self, data: BaseData) -> Sequence[Pair]:
        return cast(PairData, data).split("train").pairs

    def batch_loss(self, batch: Batch) -> Tensor:
        logits, labels = self.global_batch(batch, self.network(self.training_tokens(batch["pairs"])), batch["labels"])
        return binary_cross_entropy_with_logits(logits, labels.float())

    def values(self, inputs: Sequence[Pair], placement: Placement) -> Tensor:
        return self.network.values(inputs, placement)

    def summarise(self, values: Tensor, labels: Tensor) -> dict[str, float]:
        loss = binary_cross_entropy_with_logits(values, labels.to(values))
        return pair_metrics(values.numpy(), labels.tolist()) | {"loss": float(loss)}

    def setup(self, stage: str) -> None:
        if isinstance(data := self.trainer.datamodule, PairData):  # type: ignore[attr-defined]
            data.label = self.label

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr, fused=self.fuses)
