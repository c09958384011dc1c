"""Two ways to put a batch through a Hugging Face classifier: packed without padding, or padded."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface

from lightning_ood.encoding.passes import Tokens

PACKED_ATTENTION = "lightning_ood_packed"

# The architectures whose packed output is tested against their padded output (packing is silently wrong for some
# others), each with its head as a function of first-token states of shape (texts, 1, width).
HEADS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "bert": lambda model, first: model.classifier(model.dropout(model.base_model.pooler(first))),
    "roberta": lambda model, first: model.classifier(first),
    "xlm-roberta": lambda model, first: model.classifier(first),
}

Runs = list[tuple[int, int]]  # (texts, tokens in each) for every stretch of equally long texts


def _split(row: Tensor, runs: Runs) -> list[Tensor]:
    """View a packed (tokens, ...) tensor as one (texts, tokens, ...) batch for each run."""
    parts = row.split([texts * length for texts, length in runs])
    return [part.unflatten(0, run) for part, run in zip(parts, runs, strict=True)]


def _packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, runs: Runs | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Attend within each text. Equally long texts form one batch, so no mask is needed."""
    if runs is None:  # Somebody calls the model in the ordinary way.
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    outputs = []
    for batch in zip(*(_split(states[0].transpose(0, 1), runs) for states in (query, key, value)), strict=True):
        q, k, v = (states.transpose(1, 2) for states in batch)
        attended = scaled_dot_product_attention(q, k, v, dropout_p=options["dropout"], scale=options["scaling"])
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None


def _mask_if_padded(attention_mask: Tensor | None = None, **options: Any) -> Any:
    if attention_mask is None:
        return None
    return AttentionMaskInterface()["sdpa"](attention_mask=attention_mask, **options)


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, _mask_if_padded)


def padded(tokens: Tokens, pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids padded on the right, and the mask of real tokens."""
    ids = pad_sequence([torch.tensor(row) for row in tokens], batch_first=True, padding_value=pad_id)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in tokens])[:, None]
    return ids.to(device), mask.long().to(device)


class PackedBatch:
    """All texts in one row, each with positions of its own."""

    def __init__(self, model: Any, tokens: Tokens, every_layer: bool) -> None:
        order = sorted(range(len(tokens)), key=lambda row: len(tokens[row]))
        self._place = torch.tensor(order, device=model.device).argsort()
        self._runs = [(len(list(rows)), length) for length, rows in groupby(len(tokens[row]) for row in order)]
        ids = torch.tensor([token for row in order for token in tokens[row]])
        pad_id = model.base_model.embeddings.position_embeddings.padding_idx
        positions = torch.cat([self._positions(batch, pad_id).flatten() for batch in _split(ids, self._runs)])
        output = model.base_model(
            input_ids=ids[None].to(model.device),
            position_ids=positions[None].to(model.device),
            token_type_ids=torch.zeros_like(ids[None], device=model.device),
            output_hidden_states=every_layer,
            runs=self._runs,
        )
        self.layers: Sequence[Tensor] = output.hidden_states[1:] if every_layer else [output.last_hidden_state]
        self.logits = HEADS[model.config.model_type](model, self.first(self.layers[-1])[:, None])

    @staticmethod
    def _positions(ids: Tensor, pad_id: int | None) -> Tensor:
        if pad_id is None:
            return torch.arange(ids.shape[1]).expand_as(ids)
        real = ids != pad_id  # RoBERTa counts from after its padding id, and skips a literal <pad> in a text.
        return real.cumsum(1) * real + pad_id

    def first(self, states: Tensor) -> Tensor:
        return torch.cat([batch[:, 0] for batch in _split(states[0], self._runs)])[self._place]

    def mean(self, states: Tensor) -> Tensor:
        return torch.cat([batch.float().mean(1) for batch in _split(states[0], self._runs)])[self._place]


class PaddedBatch:
    """The model's own forward pass, for every architecture."""

    def __init__(self, model: Any, tokens: Tokens) -> None:
        ids, self._mask = padded(tokens, model.config.pad_token_id, model.device)
        output = model(input_ids=ids, attention_mask=self._mask, output_hidden_states=True)
        states = output.encoder_hidden_states if model.config.is_encoder_decoder else output.hidden_states
        self.layers: Sequence[Tensor] = states[1:]
        self.logits: Tensor = output.logits

    def first(self, states: Tensor) -> Tensor:
        return states[:, 0]

    def mean(self, states: Tensor) -> Tensor:
        return (states.float() * self._mask[..., None]).sum(1) / self._mask.sum(1, keepdim=True)
