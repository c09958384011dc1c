"""BART as a judge of how likely one text is, given another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad
from transformers import AutoModelForSeq2SeqLM

from lightning_ood.encoders.devices import on_device
from lightning_ood.encoders.layouts import padded, real_tokens
from lightning_ood.encoders.passes import Tokens
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pretrained import load_config
from lightning_ood.errors import UserError
from lightning_ood.paraphrase.models import PretrainedPairModel, length_groups, packed, selected, ungrouped, unpacked
from lightning_ood.texts import Pair

_LOGITS = 2**24  # Held at once when a CPU scores, which is 64 MB. An accelerator takes 16 times as many.


class Seq2Seq(PretrainedPairModel):
    """A row is a source and a target. Its loss is the target's mean a token, in nats, with `<s>` and `</s>`."""

    def __init__(self, backbone: str, max_length: int, **options: Any) -> None:
        config = load_config(backbone)
        if config.model_type != "bart":
            raise UserError(f"{backbone} is no BART model, as a generator must be. Choose one like facebook/bart-base.")
        super().__init__(backbone, AutoModelForSeq2SeqLM, config, max_length, **options)

    def forward(self, tokens: Tokens) -> Tensor:
        sources, targets = unpacked(tokens)
        distinct = {source: row for row, source in enumerate(dict.fromkeys(map(tuple, sources)))}
        encoded, device = self._encoded(list(distinct)), self.model.device
        groups, states = length_groups(targets, device), []
        for rows in groups:
            own = [sources[row] for row in rows]
            memory = selected(encoded, [distinct[tuple(source)] for source in own])
            states.append(self._decoded(memory, own, [targets[row] for row in rows]))
        ordered = [targets[row] for rows in groups for row in rows]
        losses = self._token_losses(torch.cat(states), on_device(torch.from_numpy(np.concatenate(ordered)), device))
        # Each row's mean, from a padded table of the losses whose spare cells take a loss of 0.
        mask = real_tokens(ordered)
        cells = np.where(mask, mask.cumsum().reshape(mask.shape), 0)
        totals = selected(pad(losses, (1, 0)), cells.ravel()).view(mask.shape).sum(1)
        return ungrouped([totals / on_device(torch.from_numpy(mask.sum(1)), device)], groups)

    def _encoded(self, sources: Tokens) -> Tensor:
        """(sources, tokens, width), padded to the longest."""
        groups, longest, parts = length_groups(sources, self.model.device), max(map(len, sources)), []
        for rows in groups:
            ids, mask = self._padded([sources[row] for row in rows])
            states = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
            parts.append(pad(states, (0, 0, 0, longest - states.shape[1])))
        return ungrouped(parts, groups)

    def _decoded(self, memory: Tensor, sources: Tokens, targets: Tokens) -> Tensor:
        """(tokens, width): the decoder's states for the real tokens of one target after another."""
        # Padding comes last, where the causal mask hides it.
        ids, _ = self._padded([[self.model.config.decoder_start_token_id, *target[:-1]] for target in targets])
        _, mask = self._padded(sources)
        states = self.model.get_decoder()(
            input_ids=ids,
            encoder_hidden_states=memory[:, : mask.shape[1]].contiguous(),
            encoder_attention_mask=mask,
            use_cache=False,
        ).last_hidden_state
        return selected(states.flatten(0, 1), np.flatnonzero(real_tokens(targets)))

    def _token_losses(self, states: Tensor, wanted: Tensor) -> Tensor:
        head, bias = self.model.lm_head.weight, self.model.final_logits_bias[0]
        logits = _LOGITS if states.is_cpu else 16 * _LOGITS
        # Training keeps every chunk for the backward pass anyway.
        size = len(wanted) if torch.is_grad_enabled() else max(logits // len(head), 1)
        return torch.cat(
            [
                cross_entropy(linear(part, head, bias).float(), right, reduction="none")
                for part, right in zip(states.split(size), wanted.split(size), strict=True)
            ]
        )

    def _padded(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        return padded(tokens, self.model.config.pad_token_id, self.model.device)


class Conditional(Seq2Seq):
    """The second sentence given the first. `max_length` is a sentence's."""

    def rows(self, pairs: Sequence[Pair]) -> Tokens:
        return list(map(packed, *(self.tokenize(side) for side in zip(*pairs, strict=True))))

    def values(self, pairs: Sequence[Pair], placement: Placement, label: str = "") -> Tensor:
        """L, the mean of both orders."""
        return super().values([*pairs, *((b, a) for a, b in pairs)], placement, label).view(2, -1).mean(0)

    def _lengths(self, pairs: Sequence[Pair]) -> list[int]:
        return list(map(max, *(self.lengths(side) for side in zip(*pairs, strict=True))))


class Joint(Seq2Seq):
    """D, the joined pair given an empty text. `max_length` is the pair's."""

    def rows(self, pairs: Sequence[Pair]) -> Tokens:
        [empty] = self.tokenize([""])
        return [packed(empty, row) for row in self.joined(pairs, self.max_length)[0]]
