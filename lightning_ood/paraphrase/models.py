"""What all models of sentence pairs share, and the transformer that reads both sentences at once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers import AutoModel

from lightning_ood.encoders.devices import on_device
from lightning_ood.encoders.huggingface import is_causal
from lightning_ood.encoders.layouts import padded
from lightning_ood.encoders.passes import Tokens, evaluating, run_pass, token_budget
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pretrained import Pretrained, load_config
from lightning_ood.errors import UserError
from lightning_ood.texts import Pair

_GAP = -1


def packed(first: Sequence[int], second: Sequence[int]) -> list[int]:
    """Two rows of tokens as one, which is what a pass sorts and shares out."""
    return [*first, _GAP, *second]


def unpacked(tokens: Tokens) -> tuple[Tokens, Tokens]:
    """
    >>> unpacked([packed([5], [6, 7]), packed([8, 9], [])])
    ([[5], [8, 9]], [[6, 7], []])
    """
    gaps = [row.index(_GAP) for row in tokens]
    return (
        [row[:gap] for row, gap in zip(tokens, gaps, strict=True)],
        [row[gap + 1 :] for row, gap in zip(tokens, gaps, strict=True)],
    )


def length_groups(tokens: Tokens, device: torch.device) -> list[list[int]]:
    """The rows' numbers in groups of like length, longest first, so that little of the work on a group is padding."""
    rest = sorted(range(len(tokens)), key=lambda row: -len(tokens[row]))
    budget = token_budget(Placement(device)) * 3 // 8
    groups = []
    while rest:
        size = max(1, budget // len(tokens[rest[0]]))
        groups.append(rest[:size])
        rest = rest[size:]
    return groups


def ungrouped(parts: Sequence[Tensor], groups: Sequence[Sequence[int]]) -> Tensor:
    """The groups' results as one tensor, in the order of the rows' numbers.

    >>> ungrouped([torch.tensor([12, 10]), torch.tensor([11])], [[2, 0], [1]])
    tensor([10, 11, 12])
    """
    return selected(torch.cat(list(parts)), np.argsort(np.concatenate(groups)))


def selected(values: Tensor, rows: ArrayLike) -> Tensor:
    """`values[rows]`, without waiting for the device, and with a gradient that is the same each time on a CPU."""
    return values.index_select(0, on_device(torch.as_tensor(rows), values.device))


class PairModel(nn.Module, ABC):
    """Gives each pair one number."""

    max_length: int

    @abstractmethod
    def rows(self, pairs: Sequence[Pair]) -> Tokens:
        """What `forward` takes."""

    @abstractmethod
    def forward(self, tokens: Tokens) -> Tensor:
        """A number for each row, with gradients."""

    @abstractmethod
    def truncated(self, pairs: Sequence[Pair]) -> list[bool]:
        """Whether a part of each pair goes unread."""

    def values(self, pairs: Sequence[Pair], placement: Placement, label: str = "") -> Tensor:
        """In float32 on the CPU, with dropout off."""
        with evaluating(self, placement):
            budget = 4 * token_budget(placement)  # The models cut it further.
            return run_pass(self.rows(pairs), lambda rows: {"": self(rows)}, placement, budget, label)[""]


class PretrainedPairModel(Pretrained, PairModel):
    def joined(self, pairs: Sequence[Pair], length: int) -> tuple[Tokens, Tokens]:
        """Each pair as one sequence, with the longer sentence cut first, and the segment of each token."""
        ids: list[list[int]] = []
        segments: list[list[int]] = []
        options = {"truncation": True, "max_length": length, "return_token_type_ids": True}
        for start in range(0, len(pairs), 2048):
            sides = (
                [self._kept_part(text) for text in side] for side in zip(*pairs[start : start + 2048], strict=True)
            )
            encoded = self.tokenizer(*sides, **options)
            ids += encoded["input_ids"]
            segments += encoded["token_type_ids"]
        return ids, segments

    def truncated(self, pairs: Sequence[Pair]) -> list[bool]:
        return [
            length > self.max_length or max(map(len, pair)) > self.max_characters
            for pair, length in zip(pairs, self._lengths(pairs), strict=True)
        ]

    def _lengths(self, pairs: Sequence[Pair]) -> list[int]:
        """Of what `max_length` limits, counted up to one more than that."""
        return [len(row) for row in self.joined(pairs, self.max_length + 1)[0]]


class CrossEncoder(PretrainedPairModel):
    """The logit of a paraphrase, from one linear layer on the first token, or for BART on the decoder's last."""

    def __init__(self, backbone: str, max_length: int, **options: Any) -> None:
        config = load_config(backbone)
        if is_causal(config) or (config.is_encoder_decoder and config.model_type != "bart"):
            raise UserError(f"{backbone} cannot classify pairs. Choose an encoder such as FacebookAI/roberta-base.")
        super().__init__(backbone, AutoModel, config, max_length, **options)
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler = None  # DDP refuses weights that get no gradient.
        self.head = nn.Linear(config.hidden_size, 1)

    def rows(self, pairs: Sequence[Pair]) -> Tokens:
        segmented = getattr(self.model.config, "type_vocab_size", 0) > 1
        encoded = zip(*self.joined(pairs, self.max_length), strict=True)
        return [packed(ids, segments if segmented else []) for ids, segments in encoded]

    def forward(self, tokens: Tokens) -> Tensor:
        joined, segments = unpacked(tokens)
        config, device = self.model.config, self.model.device

        def compute(rows: list[int]) -> Tensor:
            ids, mask = padded([joined[row] for row in rows], config.pad_token_id, device)
            inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
            if segments[0]:
                inputs["token_type_ids"] = padded([segments[row] for row in rows], 0, device)[0]
            if config.is_encoder_decoder:
                inputs |= {"decoder_input_ids": ids, "use_cache": False}
            states: Tensor = self.model(**inputs).last_hidden_state
            if config.is_encoder_decoder:
                return states[torch.arange(len(rows), device=device), mask.sum(1) - 1]
            return states[:, 0]

        groups = length_groups(joined, device)
        logits: Tensor = self.head(ungrouped(list(map(compute, groups)), groups))
        return logits[:, 0].float()
