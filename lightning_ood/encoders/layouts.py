"""Two ways to lay a batch of texts out for a model: padded to one length, or packed into one row."""

from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_ood.encoders.attention import Packing
from lightning_ood.encoders.devices import on_device
from lightning_ood.encoders.passes import Tokens


def suits_packing(device: torch.device) -> bool:
    """Packing saves arithmetic, a CPU's bottleneck, but triples the number of calls, an accelerator's bottleneck."""
    return device.type == "cpu"


def real_tokens(tokens: Tokens) -> np.ndarray:
    """Return which places of a padded batch hold a token.

    >>> real_tokens([[7], [8, 9]]).tolist()
    [[True, False], [True, True]]
    """
    lengths = np.array([len(row) for row in tokens])
    return np.arange(lengths.max()) < lengths[:, None]


def padded(tokens: Tokens, pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the ids, padded on the right, and the mask of real tokens."""
    mask = real_tokens(tokens)
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = np.fromiter(chain.from_iterable(tokens), np.int64)
    return on_device(torch.from_numpy(ids), device), on_device(torch.from_numpy(mask.astype(np.int64)), device)


class Padded:
    """A row for each text. States are (texts, tokens, width).

    Attributes:
        inputs: The model's keyword arguments.
    """

    def __init__(self, ids: Tensor, mask: Tensor, has_padding: bool = True) -> None:
        self._mask = mask
        # Without a mask, a GPU can use its fastest attention.
        self.inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask if has_padding else None}

    def first_tokens(self, states: Tensor) -> Tensor:
        """Keep only the first token of each text, in the same layout."""
        return states[:, :1]

    def first(self, states: Tensor) -> Tensor:
        return states[:, 0].float()

    def mean(self, states: Tensor) -> Tensor:
        return (states.float() * self._mask[..., None]).sum(1) / self._mask.sum(1, keepdim=True)

    def each(self, states: Tensor) -> Tensor:
        return states.float()

    def in_order(self, rows: Tensor) -> Tensor:
        return rows


class Causal(Padded):
    """A decoder's first token has seen nothing else, so its last token takes that place in every pooling."""

    def first(self, states: Tensor) -> Tensor:
        last = (self._mask.sum(1) - 1)[:, None, None].expand(-1, 1, states.shape[2])
        return states.gather(1, last)[:, 0].float()


class Packed:
    """All texts in one row, shortest first, each with positions of its own. States are (1, tokens, width).

    It has the methods of `Padded`, and is for BERT-like models on a CPU.
    """

    def __init__(self, model: Any, tokens: Tokens) -> None:
        order = sorted(range(len(tokens)), key=lambda row: len(tokens[row]))
        lengths = [len(tokens[row]) for row in order]
        self._packing = Packing(lengths)
        self._starts = torch.tensor([0, *accumulate(lengths[:-1])])
        self._places = torch.tensor(order).argsort()
        ids = torch.tensor([token for row in order for token in tokens[row]])
        pad_id = model.base_model.embeddings.position_embeddings.padding_idx
        positions = torch.cat([self._positions(batch, pad_id).flatten() for batch in self._packing.split(ids)])
        self.inputs: dict[str, Any] = {
            "input_ids": ids[None],
            "position_ids": positions[None],
            "token_type_ids": torch.zeros_like(ids[None]),
            "packing": self._packing,
        }

    @staticmethod
    def _positions(ids: Tensor, pad_id: int | None) -> Tensor:
        if pad_id is None:
            return torch.arange(ids.shape[1]).expand_as(ids)
        real = ids != pad_id  # RoBERTa counts from after its padding id, and skips a literal <pad> in a text.
        return real.cumsum(1) * real + pad_id

    def first_tokens(self, states: Tensor) -> Tensor:
        return states if states.shape[1] == len(self._starts) else states[:, self._starts]

    def first(self, states: Tensor) -> Tensor:
        return self.first_tokens(states)[0].float()

    def mean(self, states: Tensor) -> Tensor:
        return torch.cat([batch.float().mean(1) for batch in self._packing.split(states[0])])

    def each(self, states: Tensor) -> Tensor:
        texts = [text for batch in self._packing.split(states[0].float()) for text in batch]
        return pad_sequence(texts, batch_first=True)

    def in_order(self, rows: Tensor) -> Tensor:
        """Put the texts' rows back into the order in which the texts were given."""
        return rows[self._places]
