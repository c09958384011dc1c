"""BART as a judge of how likely one text is, given another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM

from lightning_ood.encoding.batches import padded
from lightning_ood.encoding.pair_models import PretrainedPairModel, in_groups, packed, unpacked
from lightning_ood.encoding.passes import Tokens
from lightning_ood.encoding.placement import Placement
from lightning_ood.encoding.pretrained import load_config
from lightning_ood.errors import UserError
from lightning_ood.texts import Pair

_LOGITS = 2**24  # Held at once when scoring, which is 64 MB.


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
        encoded = self._encoded(list(distinct))
        states = torch.cat(self._decoded([encoded[distinct[tuple(source)]] for source in sources], targets))
        wanted = torch.tensor([token for target in targets for token in target], device=states.device)
        head, bias = self.model.lm_head.weight, self.model.final_logits_bias[0]
        # Training keeps every chunk for the backward pass anyway.
        size = len(wanted) if torch.is_grad_enabled() else max(_LOGITS // len(head), 1)
        losses = torch.cat(
            [
                cross_entropy(linear(part, head, bias).float(), right, reduction="none")
                for part, right in zip(states.split(size), wanted.split(size), strict=True)
            ]
        )
        return torch.stack([row.mean() for row in losses.split(list(map(len, targets)))])

    def _encoded(self, sources: Tokens) -> list[Tensor]:
        def compute(rows: list[int]) -> list[Tensor]:
            ids, mask = self._padded([sources[row] for row in rows])
            states = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
            return [own[: len(sources[row])] for row, own in zip(rows, states.unbind(), strict=True)]

        return in_groups(sources, self.model.device, compute)

    def _decoded(self, encoded: Sequence[Tensor], targets: Tokens) -> list[Tensor]:
        def compute(rows: list[int]) -> list[Tensor]:
            # Padding comes last, where the causal mask hides it.
            ids, _ = self._padded([[self.model.config.decoder_start_token_id, *targets[row][:-1]] for row in rows])
            memory = [encoded[row] for row in rows]
            states = self.model.get_decoder()(
                input_ids=ids,
                encoder_hidden_states=pad_sequence(memory, batch_first=True),
                encoder_attention_mask=self._padded([[0] * len(each) for each in memory])[1],
                use_cache=False,
            ).last_hidden_state
            return [own[: len(targets[row])] for row, own in zip(rows, states.unbind(), strict=True)]

        return in_groups(targets, self.model.device, compute)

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
