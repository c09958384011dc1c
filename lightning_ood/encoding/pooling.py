"""One vector a text from its token states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ood.encoding.batches import PackedBatch, PaddedBatch


@dataclass(frozen=True)
class Pooling:
    """The mean, over some blocks' outputs, of the first token or of all tokens, special ones included."""

    blocks: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    first_token: bool = False
    every_layer: bool = False

    def __call__(self, batch: PackedBatch | PaddedBatch) -> Tensor:
        reduce = batch.first if self.first_token else batch.mean
        return torch.stack([reduce(states).float() for states in self.blocks(batch.layers)]).mean(0)


# The embeddings are no block, and `last_cls` is never the output of a model's pooler.
POOLINGS = {
    "last_cls": Pooling(lambda blocks: blocks[-1:], first_token=True),
    "last_avg": Pooling(lambda blocks: blocks[-1:]),
    "first_last_avg": Pooling(lambda blocks: [blocks[0], blocks[-1]], every_layer=True),
    "avg_avg": Pooling(lambda blocks: blocks, every_layer=True),
}
# What the linear head of a frozen encoder reads. Stored guards depend on it.
HEAD_POOLING = "last_avg"
