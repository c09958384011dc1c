"""The one loop that runs a model over many texts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Protocol

import torch
from torch import Tensor, nn

from lightning_ood.encoding.placement import Placement
from lightning_ood.progress import progress
from lightning_ood.tensors import roomy

Tokens = Sequence[Sequence[int]]
Values = dict[str, Tensor]

_ROUND_TEXTS = 16384  # How many a process computes before their values go to their place.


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
    switched = [layer for layer in model.modules() if layer.training != dropout]
    home = next(model.parameters()).device
    if moves := home != placement.device:
        model.to(placement.device)
    for layer in switched:
        layer.training = dropout
    try:
        with torch.no_grad(), placement.isolated_random_state() if dropout else nullcontext(), placement.autocast():
            yield
    finally:
        if moves:
            model.to(home)
        for layer in switched:
            layer.training = not dropout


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
    firsts: dict[tuple[int, ...], int] = {}
    originals = torch.tensor([firsts.setdefault(tuple(row), number) for number, row in enumerate(tokens)])
    ranked = sorted(firsts.values(), key=lambda row: -len(tokens[row]))
    share, size = slice(placement.rank, None, placement.world_size), _ROUND_TEXTS * placement.world_size

    values: Values = {}
    total = sum(len(tokens[row]) for row in ranked[share])
    with progress(label if placement.rank == 0 else "", "tokens", total) as bar:
        for start in range(0, len(ranked), size):
            mine = ranked[start : start + size][share]
            for rows, computed in placement.gather((mine, _computed(mine, tokens, compute, budget, bar.update))):
                for name, value in computed.items():
                    if name not in values:
                        values[name] = roomy(len(tokens), *value.shape[1:])
                    values[name][torch.tensor(rows)] = value
    for copies in (originals != torch.arange(len(tokens))).nonzero()[:, 0].split(_ROUND_TEXTS):
        for value in values.values():
            value[copies] = value[originals[copies]]
    return values


def _computed(
    rows: list[int], tokens: Tokens, compute: Callable[[Tokens], Values], budget: int, advance: Callable[[int], object]
) -> Values:
    """The values stay on the device until the end, so that the next batch is prepared while it works."""
    values: Values = {}
    done = 0
    for batch in batches_by_length(rows, tokens, budget):
        texts = [tokens[row] for row in batch]
        for name, value in compute(texts).items():
            if name not in values:
                values[name] = value.new_empty(len(rows), *value.shape[1:], dtype=torch.float32)
            values[name][done : done + len(batch)] = value
        done += len(batch)
        advance(sum(map(len, texts)))
    return {name: value.cpu() for name, value in values.items()}
