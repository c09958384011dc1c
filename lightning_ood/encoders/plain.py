"""A BERT-like encoder as a short list of tensor operations, for serving on a CPU and for exporting.

Transformers' own forward pass spends as long in Python as in arithmetic on one short text, and its traced graph
computes on padding. Tests hold this one to the same results.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, linear, scaled_dot_product_attention

from lightning_ood.encoders.batches import HEADS
from lightning_ood.encoders.layouts import Padded
from lightning_ood.encoders.passes import Values
from lightning_ood.encoders.pooling import Pool


class PlainBert(nn.Module):
    """Runs the `model` that it was made for, whose weights must not change. It has no dropout and no gradients."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.joined = nn.ModuleList(_joined(block.attention.self) for block in model.base_model.encoder.layer)
        for layer in [*self.joined, *model.base_model.encoder.modules()]:
            if isinstance(layer, nn.Linear):  # The same values, column by column: a sixth quicker for a short text.
                layer.weight.data = layer.weight.data.T.contiguous().T

    @staticmethod
    def suits(model: Any) -> bool:
        config = model.config
        absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
        return config.model_type in HEADS and config.hidden_act == "gelu" and absolute and model.dtype == torch.float32

    def forward(self, model: Any, ids: Tensor, mask: Tensor, poolings: Collection[str], with_logits: bool) -> Values:
        """Only attention and pooling see the padded batch. All else is computed on the real tokens, in one matrix."""
        (texts, length), blocks, layout = ids.shape, model.base_model.encoder.layer, Padded(ids, mask)
        real = mask.flatten().nonzero()[:, 0]
        places = mask.flatten().cumsum(0) - 1  # Padding repeats the token before it.
        ignored = (1 - mask[:, None, None].float()) * -1e30
        states = _embedded(model.base_model.embeddings, ids, real)
        pool = Pool({*poolings, *(["last_cls"] if with_logits else [])}, len(blocks))
        for number, (block, joined) in enumerate(zip(blocks, self.joined, strict=True)):
            parts = (
                _linear(joined, states)
                .index_select(0, places)
                .view(texts, length, 3 * model.config.num_attention_heads, -1)
            )
            queries, keys, values = parts.transpose(1, 2).chunk(3, 1)
            attended = _attention(queries, keys, values, ignored)
            states = _added(
                block.attention.output,
                attended.transpose(1, 2).reshape(texts * length, -1).index_select(0, real),
                states,
            )
            states = _added(block.output, _gelu(_linear(block.intermediate.dense, states)), states)
            if pool.reads(number):
                pool.add(number, states.index_select(0, places).view(texts, length, -1), layout)
        pooled = pool.values()
        if with_logits:
            pooled["logits"] = HEADS[model.config.model_type](model, pooled["last_cls"][:, None])
        return pooled


def _embedded(tables: Any, ids: Tensor, real: Tensor) -> Tensor:
    if (pad_id := tables.position_embeddings.padding_idx) is None:
        positions = torch.arange(ids.shape[1]).expand_as(ids)
    else:  # RoBERTa counts from after its padding id, and skips a literal <pad> in a text.
        counted = (ids != pad_id).long()
        positions = counted.cumsum(1) * counted + pad_id
    words = tables.word_embeddings.weight.index_select(0, ids.flatten().index_select(0, real))
    placed = tables.position_embeddings.weight.index_select(0, positions.flatten().index_select(0, real))
    return _normalised(tables.LayerNorm, words + tables.token_type_embeddings.weight[0] + placed)


def _joined(attention: Any) -> nn.Linear:
    """One layer for the queries, keys and values. It holds a copy of their weights."""
    layers = attention.query, attention.key, attention.value
    joined = nn.Linear(1, 1, device="meta")
    for name in ("weight", "bias"):
        setattr(joined, name, nn.Parameter(torch.cat([getattr(layer, name).data for layer in layers]), False))
    return joined


def _attention(queries: Tensor, keys: Tensor, values: Tensor, ignored: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # onnxruntime is quicker with the steps than with its own operator.
        return (queries @ keys.transpose(2, 3) * queries.shape[3] ** -0.5 + ignored).softmax(3) @ values
    return scaled_dot_product_attention(queries, keys, values, ignored)


def _gelu(states: Tensor) -> Tensor:
    return gelu(states) if torch.compiler.is_compiling() else torch.ops.aten.gelu_(states)


def _linear(layer: Any, states: Tensor) -> Tensor:
    return linear(states, layer.weight, layer.bias)


def _normalised(layer: Any, states: Tensor) -> Tensor:
    return layer_norm(states, layer.normalized_shape, layer.weight, layer.bias, layer.eps)


def _added(output: Any, states: Tensor, residual: Tensor) -> Tensor:
    return _normalised(output.LayerNorm, _linear(output.dense, states).add_(residual))
