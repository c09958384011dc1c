"""Pooling turns the states of a text's tokens into one vector."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Pooling:
    """The mean, over some blocks' outputs, of the first token or of all tokens, special ones included."""

    blocks: Callable[[range], Sequence[int]]
    first_token: bool = False


# The embedding layer does not count as a block. `last_cls` is taken before a model's own pooler.
POOLINGS = {
    "last_cls": Pooling(lambda blocks: blocks[-1:], first_token=True),
    "last_avg": Pooling(lambda blocks: blocks[-1:]),
    "first_last_avg": Pooling(lambda blocks: [blocks[0], blocks[-1]]),
    "avg_avg": Pooling(lambda blocks: blocks),
}
# The main view of a Hugging Face encoder, which a linear head reads. Stored checkpoints depend on it.
HEAD_POOLING = "last_avg"


class Layout(Protocol):
    """How a batch's token states give one float32 row for each text."""

    def first(self, states: Tensor) -> Tensor: ...

    def mean(self, states: Tensor) -> Tensor: ...


class Pool:
    """A running sum for each named pooling, so that no block's output has to be kept."""

    def __init__(self, names: Collection[str], depth: int) -> None:
        self._blocks = {name: POOLINGS[name].blocks(range(depth)) for name in names}
        self._sums: dict[str, Tensor] = {}

    def averages_tokens(self, block: int) -> bool:
        return any(block in blocks and not POOLINGS[name].first_token for name, blocks in self._blocks.items())

    def add(self, block: int, states: Tensor, layout: Layout) -> None:
        mean = layout.mean(states) if self.averages_tokens(block) else None
        for name, blocks in self._blocks.items():
            for _ in range(blocks.count(block)):
                rows = layout.first(states) if mean is None or POOLINGS[name].first_token else mean
                self._sums[name] = self._sums[name] + rows if name in self._sums else rows

    def values(self) -> dict[str, Tensor]:
        return {name: self._sums[name] / len(blocks) for name, blocks in self._blocks.items()}
