"""The networks that give a sentence pair one number: a cross-encoder, BART as a generator, and two word baselines."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, linear, pad
from torch.nn.utils.rnn import pack_padded_sequence
from transformers import AutoModel, AutoModelForSeq2SeqLM

from lightning_ood.encoders.devices import on_device
from lightning_ood.encoders.huggingface import is_causal
from lightning_ood.encoders.layouts import padded, real_tokens
from lightning_ood.encoders.passes import Tokens, evaluating, run_pass, token_budget
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pretrained import Pretrained, load_config
from lightning_ood.errors import UserError
from lightning_ood.texts import Pair

_GAP = -1


def packed(first: Sequence[int], second: Sequence[int]) -> list[int]:
    """Join two lists of tokens into one row, so that a pass can sort and batch pairs as it does texts."""
    return [*first, _GAP, *second]


def unpacked(tokens: Tokens) -> tuple[Tokens, Tokens]:
    """Split packed rows into their first and their second lists.

    >>> unpacked([packed([5], [6, 7]), packed([8, 9], [])])
    ([[5], [8, 9]], [[6, 7], []])
    """
    gaps = [row.index(_GAP) for row in tokens]
    firsts = [row[:gap] for row, gap in zip(tokens, gaps, strict=True)]
    return firsts, [row[gap + 1 :] for row, gap in zip(tokens, gaps, strict=True)]


def length_groups(tokens: Tokens, device: torch.device) -> list[list[int]]:
    """Group the rows' numbers by length, longest first, so that little of the work on a group is padding."""
    rest = sorted(range(len(tokens)), key=lambda row: -len(tokens[row]))
    budget = token_budget(Placement(device)) * 3 // 8
    groups = []
    while rest:
        size = max(1, budget // len(tokens[rest[0]]))
        groups.append(rest[:size])
        rest = rest[size:]
    return groups


def ungrouped(parts: Sequence[Tensor], groups: Sequence[Sequence[int]]) -> Tensor:
    """Join the groups' results into one tensor, in the order of the rows' numbers.

    >>> ungrouped([torch.tensor([12, 10]), torch.tensor([11])], [[2, 0], [1]])
    tensor([10, 11, 12])
    """
    return selected(torch.cat(list(parts)), np.argsort(np.concatenate(groups)))


def selected(values: Tensor, rows: ArrayLike) -> Tensor:
    """Return `values[rows]` without waiting for the device, and with a deterministic gradient on a CPU."""
    return values.index_select(0, on_device(torch.as_tensor(rows), values.device))


class PairModel(nn.Module, ABC):
    """A network that gives each sentence pair one number."""

    max_length: int

    @abstractmethod
    def rows(self, pairs: Sequence[Pair]) -> Tokens:
        """Tokenise the pairs into the rows that `forward` takes."""

    @abstractmethod
    def forward(self, tokens: Tokens) -> Tensor:
        """Return one number for each row, with gradients."""

    @abstractmethod
    def truncated(self, pairs: Sequence[Pair]) -> list[bool]:
        """Return for each pair whether the model reads only a part of it."""

    def values(self, pairs: Sequence[Pair], placement: Placement, label: str = "") -> Tensor:
        """Return each pair's number, computed with dropout off, as float32 on the CPU."""
        with evaluating(self, placement):
            budget = 4 * token_budget(placement)  # The models cut it further.
            return run_pass(self.rows(pairs), lambda rows: {"": self(rows)}, placement, budget, label)[""]


class PretrainedPairModel(Pretrained, PairModel):
    def joined(self, pairs: Sequence[Pair], length: int) -> tuple[Tokens, Tokens]:
        """Return each pair as one sequence, cutting the longer sentence first, and each token's segment."""
        ids: list[list[int]] = []
        segments: list[list[int]] = []
        options = {"truncation": True, "max_length": length, "return_token_type_ids": True}
        for start in range(0, len(pairs), 2048):
            chunk = pairs[start : start + 2048]
            sides = ([self._kept_part(text) for text in side] for side in zip(*chunk, strict=True))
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
        """Return the token counts that `max_length` limits. Counting stops at one more than the limit."""
        return [len(row) for row in self.joined(pairs, self.max_length + 1)[0]]


class CrossEncoder(PretrainedPairModel):
    """Gives the logit of a paraphrase from a linear layer on the first token, or for BART on the decoder's last."""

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


_LOGITS = 2**24  # Held at once when a CPU scores, which is 64 MB. An accelerator takes 16 times as many.


class Seq2Seq(PretrainedPairModel):
    """Gives the mean loss per token of a target text given a source text, in nats, counting `<s>` and `</s>`."""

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
        """Return the encoder's states as (sources, tokens, width), padded to the longest source."""
        groups, longest, parts = length_groups(sources, self.model.device), max(map(len, sources)), []
        for rows in groups:
            ids, mask = self._padded([sources[row] for row in rows])
            states = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
            parts.append(pad(states, (0, 0, 0, longest - states.shape[1])))
        return ungrouped(parts, groups)

    def _decoded(self, memory: Tensor, sources: Tokens, targets: Tokens) -> Tensor:
        """Return the decoder's states as (tokens, width), for the real tokens of one target after another."""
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
        chunks = zip(states.split(size), wanted.split(size), strict=True)
        losses = [cross_entropy(linear(part, head, bias).float(), right, reduction="none") for part, right in chunks]
        return torch.cat(losses)

    def _padded(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        return padded(tokens, self.model.config.pad_token_id, self.model.device)


class Conditional(Seq2Seq):
    """Gives the loss of the second sentence given the first. `max_length` limits each sentence."""

    def rows(self, pairs: Sequence[Pair]) -> Tokens:
        return list(map(packed, *(self.tokenize(side) for side in zip(*pairs, strict=True))))

    def values(self, pairs: Sequence[Pair], placement: Placement, label: str = "") -> Tensor:
        """Return L, the mean loss over both orders of each pair."""
        return super().values([*pairs, *((b, a) for a, b in pairs)], placement, label).view(2, -1).mean(0)

    def _lengths(self, pairs: Sequence[Pair]) -> list[int]:
        return list(map(max, *(self.lengths(side) for side in zip(*pairs, strict=True))))


class Joint(Seq2Seq):
    """Gives D, the loss of the joined pair given an empty text. `max_length` limits the whole pair."""

    def rows(self, pairs: Sequence[Pair]) -> Tokens:
        [empty] = self.tokenize([""])
        return [packed(empty, row) for row in self.joined(pairs, self.max_length)[0]]


_UNKNOWN = 0


def words(text: str, most: int | None = None) -> list[str]:
    """Split a text into at most `most` case-folded words and punctuation marks.

    >>> words("Isn't it?")
    ['isn', "'", 't', 'it', '?']
    """
    return [found[0].casefold() for found in islice(re.finditer(r"\w+|[^\w\s]", text), most)]


class WordModel(PairModel):
    """The base of the baselines with no pre-trained model. `max_length` is the most words kept of a sentence."""

    def __init__(self, vocabulary: Sequence[str], max_length: int) -> None:
        super().__init__()
        self.max_length = max_length
        self._numbers = {word: number for number, word in enumerate(vocabulary, start=1)}

    def rows(self, pairs: Sequence[Pair]) -> Tokens:
        def ids(text: str) -> list[int]:
            return [self._numbers.get(word, _UNKNOWN) for word in words(text, self.max_length)] or [_UNKNOWN]

        return [packed(ids(first), ids(second)) for first, second in pairs]

    def truncated(self, pairs: Sequence[Pair]) -> list[bool]:
        return [any(len(words(text, self.max_length + 1)) > self.max_length for text in pair) for pair in pairs]

    def _sentences(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Return the ids and the mask of all first sentences, followed by all second ones."""
        firsts, seconds = unpacked(tokens)
        return padded([*firsts, *seconds], _UNKNOWN, next(self.parameters()).device)


class CountsCosine(WordModel):
    """Word counts, one shared dense layer, and a learned scale and bias on the cosine."""

    def __init__(self, vocabulary: Sequence[str], max_length: int, width: int) -> None:
        super().__init__(vocabulary, max_length)
        self.counts = nn.Embedding(len(vocabulary) + 1, width)  # A sum of rows is a linear layer on counts.
        nn.init.normal_(self.counts.weight, std=0.05)
        self.bias = nn.Parameter(torch.zeros(width))
        # At a rate of 1e-3 these two move little, so they start where cosines from 0 to 1 span the probabilities.
        self.scale, self.shift = nn.Parameter(torch.tensor(5.0)), nn.Parameter(torch.tensor(-2.5))

    def forward(self, tokens: Tokens) -> Tensor:
        ids, mask = self._sentences(tokens)
        first, second = torch.tanh((self.counts(ids) * mask[..., None]).sum(1) + self.bias).chunk(2)
        return self.scale * cosine_similarity(first, second) + self.shift


class Recurrent(WordModel):
    """One shared bidirectional LSTM, whose final states for both sentences go through a dense network."""

    def __init__(self, vocabulary: Sequence[str], max_length: int, embedding_width: int, width: int) -> None:
        super().__init__(vocabulary, max_length)
        self.embedding = nn.Embedding(len(vocabulary) + 1, embedding_width)
        self.lstm = nn.LSTM(embedding_width, width, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(4 * width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, tokens: Tokens) -> Tensor:
        ids, _ = self._sentences(tokens)
        lengths = [len(sentence) for side in unpacked(tokens) for sentence in side]
        inputs = pack_padded_sequence(self.embedding(ids), lengths, batch_first=True, enforce_sorted=False)
        _, (final, _) = self.lstm(inputs)
        logits: Tensor = self.head(torch.cat(torch.cat(final.unbind(), dim=1).chunk(2), dim=1))
        return logits[:, 0].float()
