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

_USUAL_TOKENS = 16  # Of one text.


class PlainBert(nn.Module):
    """Runs the `model` that it was made for, whose weights must not change. It has no dropout and no gradients."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(_Products(block) for block in model.base_model.encoder.layer)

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
        for number, (block, products) in enumerate(zip(blocks, self.blocks, strict=True)):
            parts = (
                products.to_attention(states)
                .index_select(0, places)
                .view(texts, length, 3 * model.config.num_attention_heads, -1)
            )
            queries, keys, values = parts.transpose(1, 2).chunk(3, 1)
            attended = _attention(queries, keys, values, ignored)
            attended = attended.transpose(1, 2).reshape(texts * length, -1).index_select(0, real)
            states = _normalised(block.attention.output.LayerNorm, products.from_attention(attended).add_(states))
            states = _normalised(block.output.LayerNorm, products.narrow(_gelu(products.widen(states))).add_(states))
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


class _Products(nn.Module):
    """The four matrix products of a block. Queries, keys and values share the first."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        attention = block.attention.self
        self.to_attention = _Product(attention.query, attention.key, attention.value)
        self.from_attention = _Product(block.attention.output.dense)
        self.widen, self.narrow = _Product(block.intermediate.dense), _Product(block.output.dense)


class _Product(nn.Module):
    """Linear layers side by side. With a copy of their weights in oneDNN's layout, a short text takes half the time."""

    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__()
        weights, biases = ([getattr(layer, name).data for layer in layers] for name in ("weight", "bias"))
        self.weight = nn.Parameter(torch.cat(weights) if weights[1:] else weights[0], requires_grad=False)
        self.bias = nn.Parameter(torch.cat(biases), requires_grad=False)
        self._packed = [torch.ops.mkldnn._reorder_linear_weight(self.weight, _USUAL_TOKENS)] if _has_onednn() else []

    def forward(self, states: Tensor) -> Tensor:
        if self._packed and not torch.compiler.is_compiling():
            return torch.ops.mkldnn._linear_pointwise(states, self._packed[0], self.bias, "none", [], "")
        return linear(states, self.weight, self.bias)


def _has_onednn() -> bool:
    """These are the operators that `torch.compile` uses on x86 processors. They are not public, so they may go."""
    on_x86 = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
    return on_x86 and all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))


def _attention(queries: Tensor, keys: Tensor, values: Tensor, ignored: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # onnxruntime is quicker with the steps than with its own operator.
        return (queries @ keys.transpose(2, 3) * queries.shape[3] ** -0.5 + ignored).softmax(3) @ values
    return scaled_dot_product_attention(queries, keys, values, ignored)


def _gelu(states: Tensor) -> Tensor:
    return gelu(states) if torch.compiler.is_compiling() else torch.ops.aten.gelu_(states)


def _normalised(layer: Any, states: Tensor) -> Tensor:
    return layer_norm(states, layer.normalized_shape, layer.weight, layer.bias, layer.eps)
