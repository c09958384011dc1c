"""Attention for a packed batch, whose texts share one row without padding. It is registered with transformers."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

PACKED_ATTENTION = "lightning_ood_packed"

_padded_attention = AttentionInterface()["sdpa"]


class Packing:
    """Where each text lies in the row.

    Attributes:
        runs: For each run of adjacent texts of equal length: the number of texts, and that length.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self.runs = [(len(list(texts)), length) for length, texts in groupby(lengths)]

    def split(self, row: Tensor) -> list[Tensor]:
        """View a (tokens, ...) tensor as one (texts, tokens, ...) batch for each run."""
        parts = row.split([texts * length for texts, length in self.runs])
        return [part.unflatten(0, run) for part, run in zip(parts, self.runs, strict=True)]


@torch.compiler.disable  # The runs differ from batch to batch, so each batch would be compiled again.
def _within_texts(packing: Packing, rows: list[Tensor], dropout: float, scale: float) -> Tensor:
    """Queries, keys, values and the result are (tokens, heads, width)."""
    outputs = []
    for batch in zip(*map(packing.split, rows), strict=True):  # Equally long texts need no mask.
        q, k, v = (states.transpose(1, 2) for states in batch)
        attended = scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=scale)
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, packing: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if packing is None:  # A padded batch.
        return _padded_attention(module, query, key, value, mask, **options)
    rows = [states[0].transpose(0, 1) for states in (query, key, value)]
    return _within_texts(packing, rows, options["dropout"], options["scaling"])[None], None


def _mask_if_padded(attention_mask: Tensor | None = None, **options: Any) -> Any:
    if attention_mask is None:
        return None
    # To find out whether the mask can be skipped, transformers would read it, and so wait for the device.
    options["allow_is_bidirectional_skip"] = False
    return AttentionMaskInterface()["sdpa"](attention_mask=attention_mask, **options)


AttentionInterface.register(PACKED_ATTENTION, _attention)
AttentionMaskInterface.register(PACKED_ATTENTION, _mask_if_padded)
