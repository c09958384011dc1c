"""The one loop that runs a model over many texts."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Protocol

import torch
from torch import Tensor, nn

from lightning_ood.encoders.devices import FREE_THE_GPU, OutOfMemory, if_out_of_memory, without_cudnn_attention
from lightning_ood.encoders.placement import Placement
from lightning_ood.progress import progress
from lightning_ood.tensors import allocate_large_tensor

Tokens = Sequence[Sequence[int]]
Values = dict[str, Tensor]

_ROUND_TEXTS = 16384  # How many texts a process encodes before the processes exchange their results.

log = logging.getLogger(__name__)


class FeatureSource(Protocol):
    """Anything that gives named values for each text: an encoder, its passes with dropout, a language model."""

    def values(self, texts: Sequence[str], outputs: Collection[str], placement: Placement, label: str = "") -> Values:
        """Return a float32 CPU tensor, with one row a text, for each of `outputs`. `label` names the progress bar."""
        ...


def token_budget(placement: Placement) -> int:
    """Return the tokens per batch: about what stays in a processor's cache, or what keeps an accelerator busy."""
    return 1024 if placement.device.type == "cpu" else 16384


@contextmanager
def evaluating(model: nn.Module, placement: Placement, dropout: bool = False) -> Iterator[None]:
    """Run `model` without gradients, then put back its device, each layer's mode and the random state."""
    switched = [layer for layer in model.modules() if layer.training != dropout]
    home = next(model.parameters()).device
    moves = home != placement.device
    for layer in switched:
        layer.training = dropout
    try:
        if moves:
            with if_out_of_memory(FREE_THE_GPU):
                model.to(placement.device)
        random_state = placement.isolated_random_state() if dropout else nullcontext()
        with torch.no_grad(), random_state, placement.autocast(), without_cudnn_attention():
            yield
    finally:
        if moves:
            model.to(home)
        for layer in switched:
            layer.training = not dropout


def run_pass(
    tokens: Tokens, compute: Callable[[Tokens], Values], placement: Placement, budget: int, label: str = ""
) -> Values:
    """Apply `compute` to batches of similar length, shared among the processes, and restore the input order.

    Copies of a text are computed once. Longest texts go first, so a lack of memory shows at the start.
    """
    firsts: dict[tuple[int, ...], int] = {}
    originals = torch.tensor([firsts.setdefault(tuple(row), number) for number, row in enumerate(tokens)])
    ranked = sorted(firsts.values(), key=lambda row: -len(tokens[row]))
    ranks, size = placement.world_size, _ROUND_TEXTS * placement.world_size

    values: Values = {}
    total = sum(len(tokens[row]) for row in ranked[placement.rank :: ranks])
    with progress(label if placement.rank == 0 else "", "tokens", total) as bar:
        for start in range(0, len(ranked), size):
            shares = [ranked[start : start + size][rank::ranks] for rank in range(ranks)]
            computed = _computed(shares[placement.rank], tokens, compute, budget, bar.update)
            if not values:  # Rank 0 always has a text, so it knows the outputs.
                shapes = placement.gather({name: value.shape[1:] for name, value in computed.items()})[0]
                values = {name: allocate_large_tensor(len(tokens), *shape) for name, shape in shapes.items()}
            for name, value in values.items():
                parts = placement.gather_rows(computed.get(name, value[:0]), list(map(len, shares)))
                for rows, part in zip(shares, parts, strict=True):
                    value[torch.tensor(rows, dtype=torch.long)] = part
    for copies in (originals != torch.arange(len(tokens))).nonzero()[:, 0].split(_ROUND_TEXTS):
        for value in values.values():
            value[copies] = value[originals[copies]]
    return values


def _computed(
    rows: list[int], tokens: Tokens, compute: Callable[[Tokens], Values], budget: int, advance: Callable[[int], object]
) -> Values:
    """Compute `rows` in batches. The values stay on the device until the end, so that it never waits for a copy.

    A batch that does not fit into the device's memory is tried again at half the size. Later ones use that size too.
    """
    values: Values = {}
    done = 0
    while done < len(rows):
        longest = len(tokens[rows[done]])
        texts = [tokens[row] for row in rows[done : done + max(1, budget // longest)]]
        try:
            with if_out_of_memory(f"Not even one text of {longest} tokens fits. Lower max_length. {FREE_THE_GPU}"):
                for name, value in compute(texts).items():
                    if name not in values:
                        values[name] = value.new_empty(len(rows), *value.shape[1:], dtype=torch.float32)
                    values[name][done : done + len(texts)] = value
        except OutOfMemory:
            if len(texts) == 1:
                raise
            budget = len(texts) // 2 * longest
            log.warning("The GPU ran out of memory, so encoding goes on with batches of %d tokens.", budget)
        else:
            done += len(texts)
            advance(sum(map(len, texts)))
    return {name: value.cpu() for name, value in values.items()}
