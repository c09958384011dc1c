"""The GAPX paper's two baselines that start from no pre-trained model. Each gives the logit of a paraphrase."""

import re
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity
from torch.nn.utils.rnn import pack_padded_sequence

from lightning_ood.encoders.layouts import padded
from lightning_ood.encoders.passes import Tokens
from lightning_ood.paraphrase.models import PairModel, packed, unpacked
from lightning_ood.texts import Pair

_UNKNOWN = 0


def words(text: str, most: int | None = None) -> list[str]:
    """
    >>> words("Isn't it?")
    ['isn', "'", 't', 'it', '?']
    """
    return [found[0].casefold() for found in islice(re.finditer(r"\w+|[^\w\s]", text), most)]


class WordModel(PairModel):
    """`max_length` is a sentence's number of words."""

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
        """The ids and the mask of all first sentences, and then of all second ones."""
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
