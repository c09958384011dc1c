"""BERT-like self-attention with one matrix product for queries, keys and values, where transformers has three.

That saves a sixth of the operations of a padded training step. On short texts, a GPU is limited by launching them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers.models.bert.modeling_bert import BertSelfAttention
from transformers.models.roberta.modeling_roberta import RobertaSelfAttention
from transformers.models.xlm_roberta.modeling_xlm_roberta import XLMRobertaSelfAttention


class _Joining(nn.Module):
    """Falls back on transformers' own attention unless `joined` is passed and all three projections are plain."""

    def forward(self: Any, states: Tensor, attention_mask: Any = None, joined: bool = False, **options: Any) -> Any:
        layers = self.query, self.key, self.value
        if not joined or any(type(layer) is not nn.Linear for layer in layers):
            return super().forward(states, attention_mask=attention_mask, **options)
        weight, bias = torch.cat([each.weight for each in layers]), torch.cat([each.bias for each in layers])
        projected = linear(states, weight, bias).unflatten(2, (3, -1, self.attention_head_size))
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()  # Each is (texts, heads, tokens, width).
        dropout = self.dropout.p if self.training else 0.0
        attended = scaled_dot_product_attention(
            query, key, value, attention_mask, dropout_p=dropout, scale=self.scaling
        )
        return attended.transpose(1, 2).flatten(2), None


class _Bert(_Joining, BertSelfAttention):
    pass


class _Roberta(_Joining, RobertaSelfAttention):
    pass


class _XLMRoberta(_Joining, XLMRobertaSelfAttention):
    pass


def allow_joining(attention: nn.Module) -> None:
    """Give an attention layer the joined forward pass. Its weights keep their names and shapes."""
    attention.__class__ = next(kind for kind in (_Bert, _Roberta, _XLMRoberta) if issubclass(kind, type(attention)))
