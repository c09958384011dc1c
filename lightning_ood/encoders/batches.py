"""Two ways to put a batch through a Hugging Face classifier: block by block, or by the model's ordinary call."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ood.encoders import layouts
from lightning_ood.encoders.joined_attention import allow_joining
from lightning_ood.encoders.layouts import Causal, Packed, Padded, padded
from lightning_ood.encoders.passes import Tokens, Values
from lightning_ood.encoders.pooling import Pool

# The architectures that may be packed: tests compare their packed and padded outputs. For some others, packing is
# silently wrong. Each value computes the logits from first-token states of shape (texts, 1, width).
HEADS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "bert": lambda model, first: model.classifier(model.dropout(model.base_model.pooler(first))),
    "roberta": lambda model, first: model.classifier(first),
    "xlm-roberta": lambda model, first: model.classifier(first),
}


def into_last_layer(model: Any, last_cls: Tensor) -> Tensor:
    """Return what the last linear layer of a model of `HEADS` reads, without dropout."""
    dense = model.base_model.pooler.dense if model.config.model_type == "bert" else model.classifier.dense
    return dense(last_cls.to(model.dtype)).tanh()


def last_layer(model: Any) -> nn.Linear:
    """Return the layer that gives a sequence classifier's logits."""
    below = set(model.base_model.modules())
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer not in below][-1]


class BlockwiseBatch:
    """Runs one batch through a model of `HEADS`, packed or padded as suits the device, and pools after each block.

    The hooks get this object through the model's keyword `pooled`. So they keep no state, and threads can share them.

    Attributes:
        values: `logits`, `last_cls` and the poolings that were asked for, in the order of `tokens`.
    """

    def __init__(self, model: Any, tokens: Tokens, poolings: Collection[str]) -> None:
        self.layout: Packed | Padded
        if layouts.suits_packing(model.device):
            self.layout = Packed(model, tokens)
        else:
            has_padding = len(set(map(len, tokens))) > 1
            self.layout = Padded(*padded(tokens, model.config.pad_token_id, model.device), has_padding)
        depth = model.config.num_hidden_layers
        self.pool = Pool({*poolings, "last_cls"}, depth)
        # Trimming is `_keep_first_tokens`. With dropout on, it would make the random numbers depend on the poolings.
        self.trims = not model.training and not self.pool.reads_all_tokens(depth - 1)
        # Joined attention copies the weights, which is worth it only if a backward pass follows.
        joined = isinstance(self.layout, Padded) and torch.is_grad_enabled()
        model.base_model(**self.layout.inputs, pooled=self, joined=joined)
        self.values: Values = {name: self.layout.in_order(rows) for name, rows in self.pool.values().items()}
        self.values["logits"] = HEADS[model.config.model_type](model, self.values["last_cls"][:, None].to(model.dtype))

    @staticmethod
    def prepare(model: Any) -> None:
        """Install the hooks, once for each model. They do not change what an ordinary call of the model gives."""
        blocks = model.base_model.encoder.layer
        for number, block in enumerate(blocks):
            block.register_forward_hook(partial(_pool_block, number), with_kwargs=True)
            allow_joining(block.attention.self)
            if model.config.hidden_act == "gelu":
                block.intermediate.intermediate_act_fn = _InPlaceGELU()
        blocks[-1].attention.register_forward_hook(_keep_first_tokens, with_kwargs=True)


class _InPlaceGELU(nn.Module):
    """Overwrites its input, which is a block's largest tensor, unless a gradient needs it."""

    def forward(self, states: Tensor) -> Tensor:
        return nn.functional.gelu(states) if torch.is_grad_enabled() else torch.ops.aten.gelu_(states)


@torch.compiler.disable
def _pool_block(number: int, block: nn.Module, args: Any, options: dict[str, Any], states: Tensor) -> None:
    if batch := options.get("pooled"):
        batch.pool.add(number, states, batch.layout)


@torch.compiler.disable
def _keep_first_tokens(attention: nn.Module, args: Any, options: dict[str, Any], output: tuple[Any, ...]) -> Any:
    """Drop all but the first tokens if no pooling reads the others. After the last attention, tokens do not mix."""
    if (batch := options.get("pooled")) and batch.trims:
        return batch.layout.first_tokens(output[0]), *output[1:]
    return None


def causal_values(model: Any, ids: Tensor, mask: Tensor, poolings: Collection[str]) -> Values:
    """Return `logits` and the poolings of a decoder. Its own head would find the last token by the padding's id."""
    layout = Causal(ids, mask)
    output = model.base_model(**layout.inputs, output_hidden_states=True, use_cache=False)
    blocks = [*output.hidden_states[1:-1], output.last_hidden_state]
    pool = Pool({*poolings, "last_cls"}, len(blocks))
    for number, states in enumerate(blocks):
        pool.add(number, states, layout)
    values, head = pool.values(), last_layer(model)
    return values | {"logits": head(values["last_cls"].to(head.weight.dtype))}


def ordinary_values(model: Any, ids: Tensor, mask: Tensor, poolings: Collection[str]) -> Values:
    """Return `logits` and the poolings of a padded batch, by the model's own forward pass, for any architecture."""
    layout = Padded(ids, mask)
    output = model(**layout.inputs, output_hidden_states=bool(poolings))
    if not poolings:
        return {"logits": output.logits}
    _, *blocks = output.encoder_hidden_states if model.config.is_encoder_decoder else output.hidden_states
    pool = Pool(poolings, len(blocks))
    for number, states in enumerate(blocks):
        pool.add(number, states, layout)
    return {"logits": output.logits} | pool.values()
