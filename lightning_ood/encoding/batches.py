"""Two ways to put a batch through a Hugging Face classifier: packed without padding, or padded."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lightning_ood.encoding.attention import Packing
from lightning_ood.encoding.passes import Tokens, Values
from lightning_ood.encoding.pooling import Pool

# The architectures whose packed output is tested against their padded output (packing is silently wrong for some
# others), each with its head as a function of first-token states of shape (texts, 1, width).
HEADS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "bert": lambda model, first: model.classifier(model.dropout(model.base_model.pooler(first))),
    "roberta": lambda model, first: model.classifier(first),
    "xlm-roberta": lambda model, first: model.classifier(first),
}


def padded(tokens: Tokens, pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids padded on the right, and the mask of real tokens."""
    ids = pad_sequence([torch.tensor(row) for row in tokens], batch_first=True, padding_value=pad_id)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in tokens])[:, None]
    return ids.to(device), mask.long().to(device)


class PackedBatch:
    """All texts in one row, shortest first, each with positions of its own.

    The batch travels through the model as the keyword `packed`, so the hooks keep no state and threads can share them.

    Attributes:
        values: `logits`, `last_cls` and the poolings that were asked for, in the order of `tokens`.
    """

    def __init__(self, model: Any, tokens: Tokens, poolings: Collection[str]) -> None:
        order = sorted(range(len(tokens)), key=lambda row: len(tokens[row]))
        self.packing = Packing([len(tokens[row]) for row in order], model.device)
        depth = model.config.num_hidden_layers
        self.pool = Pool({*poolings, "last_cls"}, depth)
        # Not with dropout on, where a seed's random numbers would then depend on which poolings are asked for.
        self.trims = not model.training and not self.pool.averages_tokens(depth - 1)
        ids = torch.tensor([token for row in order for token in tokens[row]])
        pad_id = model.base_model.embeddings.position_embeddings.padding_idx
        positions = torch.cat([self._positions(batch, pad_id).flatten() for batch in self.packing.split(ids)])
        place = torch.tensor(order).argsort().to(model.device)  # Later, the copy would wait for the pass.
        model.base_model(
            input_ids=ids[None].to(model.device),
            position_ids=positions[None].to(model.device),
            token_type_ids=torch.zeros_like(ids[None], device=model.device),
            packed=self,
        )
        self.values: Values = {name: rows[place] for name, rows in self.pool.values().items()}
        self.values["logits"] = HEADS[model.config.model_type](model, self.values["last_cls"][:, None].to(model.dtype))

    @staticmethod
    def prepare(model: Any) -> None:
        """Once for each model. An ordinary call gives what it gave before."""
        blocks = model.base_model.encoder.layer
        for number, block in enumerate(blocks):
            block.register_forward_hook(partial(_pool_block, number), with_kwargs=True)
            if model.config.hidden_act == "gelu":
                block.intermediate.intermediate_act_fn = _InPlaceGELU()
        blocks[-1].attention.register_forward_hook(_keep_first_tokens, with_kwargs=True)

    @staticmethod
    def _positions(ids: Tensor, pad_id: int | None) -> Tensor:
        if pad_id is None:
            return torch.arange(ids.shape[1]).expand_as(ids)
        real = ids != pad_id  # RoBERTa counts from after its padding id, and skips a literal <pad> in a text.
        return real.cumsum(1) * real + pad_id

    def first(self, states: Tensor) -> Tensor:
        return (states[0] if self.trims else states[0, self.packing.bounds[:-1]]).float()

    def mean(self, states: Tensor) -> Tensor:
        return torch.cat([batch.float().mean(1) for batch in self.packing.split(states[0])])


class _InPlaceGELU(nn.Module):
    """Where no gradient needs its input, which is a block's largest tensor."""

    def forward(self, states: Tensor) -> Tensor:
        return nn.functional.gelu(states) if torch.is_grad_enabled() else torch.ops.aten.gelu_(states)


@torch.compiler.disable
def _pool_block(number: int, block: nn.Module, args: Any, options: dict[str, Any], states: Tensor) -> None:
    if batch := options.get("packed"):
        batch.pool.add(number, states, batch)


@torch.compiler.disable
def _keep_first_tokens(attention: nn.Module, args: Any, options: dict[str, Any], output: tuple[Any, ...]) -> Any:
    """After the last attention no token affects another, so those that nothing reads can skip the rest."""
    if (batch := options.get("packed")) and batch.trims:
        return output[0][:, batch.packing.bounds[:-1]], *output[1:]
    return None


class PaddedBatch:
    """The model's own forward pass, for every architecture.

    Attributes:
        values: `logits` and the poolings that were asked for.
    """

    def __init__(self, model: Any, ids: Tensor, mask: Tensor, poolings: Collection[str]) -> None:
        self._mask = mask
        output = model(input_ids=ids, attention_mask=mask, output_hidden_states=bool(poolings))
        self.values: Values = {"logits": output.logits}
        if poolings:
            _, *blocks = output.encoder_hidden_states if model.config.is_encoder_decoder else output.hidden_states
            pool = Pool(poolings, len(blocks))
            for number, states in enumerate(blocks):
                pool.add(number, states, self)
            self.values |= pool.values()

    def first(self, states: Tensor) -> Tensor:
        return states[:, 0].float()

    def mean(self, states: Tensor) -> Tensor:
        return (states.float() * self._mask[..., None]).sum(1) / self._mask.sum(1, keepdim=True)
