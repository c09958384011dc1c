"""The one loop that runs a model over many texts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Protocol

import torch
from torch import Tensor, nn

from lightning_ood.encoding.placement import Placement
from lightning_ood.progress import progress

Tokens = Sequence[Sequence[int]]
Values = dict[str, Tensor]


class Source(Protocol):
    """Anything that gives named values for each text: an encoder, its passes with dropout, a language model."""

    def values(self, texts: Sequence[str], outputs: Collection[str], placement: Placement, label: str = "") -> Values:
        """A float32 CPU tensor for each of `outputs`, a row a text, in order. `label` names the progress bar."""
        ...


def token_budget(placement: Placement) -> int:
    """Tokens a batch: about what stays in a processor's cache, or what keeps an accelerator busy."""
    return 1024 if placement.device.type == "cpu" else 16384


@contextmanager
def borrowed(model: nn.Module, placement: Placement, dropout: bool = False) -> Iterator[None]:
    """Run `model` without gradients, then put back its device, each layer's mode and the random state."""
    modes = {layer: layer.training for layer in model.modules()}
    home = next(model.parameters()).device
    model.to(placement.device).train(dropout)
    try:
        with torch.no_grad(), placement.isolated_random_state() if dropout else nullcontext(), placement.autocast():
            yield
    finally:
        model.to(home)
        for layer, mode in modes.items():
            layer.training = mode


def batches_by_length(rows: list[int], tokens: Tokens, budget: int) -> Iterator[list[int]]:
    """Cut rows, longest first, into batches that stay within the budget even when padded."""
    start = 0
    while start < len(rows):
        size = max(1, budget // len(tokens[rows[start]]))
        yield rows[start : start + size]
        start += size


def run_pass(
    tokens: Tokens, compute: Callable[[Tokens], Values], placement: Placement, budget: int, label: str = ""
) -> Values:
    """Apply `compute` to batches of similar length, shared among the processes, and restore the input order.

    Copies of a text are computed once. Longest texts go first, so a lack of memory shows at the start.
    """
    positions: dict[tuple[int, ...], int] = {}
    order = torch.tensor([positions.setdefault(tuple(row), len(positions)) for row in tokens])
    distinct = list(positions)
    mine = sorted(range(len(distinct)), key=lambda row: -len(distinct[row]))[placement.rank :: placement.world_size]

    values: Values = {}
    done = 0
    total = sum(len(distinct[row]) for row in mine)
    with progress(label if placement.rank == 0 else "", "tokens", total) as bar:
        for batch in batches_by_length(mine, distinct, budget):
            texts = [distinct[row] for row in batch]
            for name, value in compute(texts).items():
                if name not in values:
                    values[name] = torch.empty(len(mine), *value.shape[1:], dtype=torch.float32)
                values[name][done : done + len(batch)] = value
            done += len(batch)
            bar.update(sum(map(len, texts)))

    shards = [shard for shard in placement.gather((mine, values)) if shard[0]]
    place = torch.tensor([row for rows, _ in shards for row in rows]).argsort()[order]
    return {name: torch.cat([shard[name] for _, shard in shards])[place] for name in shards[0][1]}
