"""Pooling turns the states of a text's tokens into one vector."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor


@dataclass(frozen=True)
class Pooling:
    """The mean, over some blocks, of the first token or of the mean of all tokens, special ones included.

    With `each` nothing is pooled yet: every text keeps all its tokens, padded on the right.
    """

    blocks: Callable[[range], Sequence[int]]
    tokens: Literal["mean", "first", "each"] = "mean"


# The embedding layer does not count as a block. `last_cls` is taken before a model's own pooler.
POOLINGS = {
    "last_cls": Pooling(lambda blocks: blocks[-1:], "first"),
    "last_avg": Pooling(lambda blocks: blocks[-1:]),
    "first_last_avg": Pooling(lambda blocks: [blocks[0], blocks[-1]]),
    "avg_avg": Pooling(lambda blocks: blocks),
}
# The main view of a Hugging Face encoder, which a linear head reads. Stored checkpoints depend on it.
HEAD_POOLING = "last_avg"
# Two more that only a sentence encoder uses. The block two thirds of the way up still knows how a text is worded.
MIDDLE, TOKEN_STATES = "middle_avg", "token_states"
_ALL_POOLINGS = POOLINGS | {
    MIDDLE: Pooling(lambda blocks: [max(round(len(blocks) * 2 / 3) - 1, 0)]),
    TOKEN_STATES: Pooling(lambda blocks: blocks[-1:], "each"),
}


class Layout(Protocol):
    """How a batch's token states give one float32 row for each text."""

    def first(self, states: Tensor) -> Tensor: ...

    def mean(self, states: Tensor) -> Tensor: ...

    def each(self, states: Tensor) -> Tensor: ...


class Pool:
    """A running sum for each named pooling, so that no block's output has to be kept."""

    def __init__(self, names: Collection[str], depth: int) -> None:
        self._blocks = {name: _ALL_POOLINGS[name].blocks(range(depth)) for name in names}
        self._sums: dict[str, Tensor] = {}

    def reads(self, block: int) -> bool:
        return any(block in blocks for blocks in self._blocks.values())

    def reads_all_tokens(self, block: int) -> bool:
        return any(block in blocks and _ALL_POOLINGS[name].tokens != "first" for name, blocks in self._blocks.items())

    def add(self, block: int, states: Tensor, layout: Layout) -> None:
        pooled: dict[str, Tensor] = {}
        for name, blocks in self._blocks.items():
            for _ in range(blocks.count(block)):
                if (how := _ALL_POOLINGS[name].tokens) not in pooled:
                    pooled[how] = getattr(layout, how)(states)
                rows = pooled[how]
                self._sums[name] = self._sums[name] + rows if name in self._sums else rows

    def values(self) -> dict[str, Tensor]:
        return {name: self._sums[name] / len(blocks) for name, blocks in self._blocks.items()}
