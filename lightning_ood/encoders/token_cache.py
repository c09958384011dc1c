"""The training split's tokens, made before the first step so that no accelerator waits for the tokenizer."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from lightning_ood.encoders.passes import Tokens
from lightning_ood.progress import progress

_CHUNK = 4096

Tokenize = Callable[[Sequence[Any]], Tokens]


class TokenCache:
    """The tokens of texts, or of pairs of them, at four bytes a token."""

    def __init__(self) -> None:
        self._tokens: dict[Hashable, array[int]] = {}

    def fill(self, inputs: Sequence[Hashable], tokenize: Tokenize, label: str) -> None:
        """Tokenise and keep all `inputs`. `label` is the title of the progress bar."""
        distinct = list(dict.fromkeys(inputs))
        with progress(label, "rows", len(distinct)) as bar:
            for start in range(0, len(distinct), _CHUNK):
                chunk = distinct[start : start + _CHUNK]
                self._tokens.update(zip(chunk, (array("i", row) for row in tokenize(chunk)), strict=True))
                bar.update(len(chunk))

    def of(self, inputs: Sequence[Hashable], tokenize: Tokenize) -> Tokens:
        """Return the tokens of a batch. If any of its inputs is not in the cache, the batch is tokenised now."""
        try:
            return [self._tokens[each].tolist() for each in inputs]
        except KeyError:
            return tokenize(inputs)
