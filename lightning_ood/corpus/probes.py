"""The probing tasks SentLen and BShift (Conneau et al., 2018), made from any texts."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from random import Random
from typing import NamedTuple
from unicodedata import category

from lightning_ood.corpus.sampling import shuffled, stratified_sample
from lightning_ood.corpus.splits import Split
from lightning_ood.texts import rows_not_seen

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\s*(?:\n|<br ?/?>)\s*")
_MOST_WORDS, _BINS = 28, 6  # As in SentEval.
_MOST_TEXTS = 200_000
_FEWEST = 10  # Sentences in each class.


class Task(NamedTuple):
    train: Split
    validation: Split
    test: Split

    @property
    def size(self) -> int:
        return sum(map(len, self))

    def sample(self, size: int) -> "Task":
        """Return about `size` sentences, divided among the splits as `derive` divides them, or all if there are few."""
        if size >= self.size:
            return self
        held = stratified_sample(self.validation, round(0.15 * size)), stratified_sample(self.test, round(0.25 * size))
        return Task(stratified_sample(self.train, size - sum(map(len, held))), *held)


def sentences_of(texts: Sequence[str]) -> list[list[str]]:
    """Return the words of each different sentence that is short enough, in a fixed random order."""
    some = stratified_sample(Split(list(texts)), _MOST_TEXTS).texts
    found = [sentence for text in some for sentence in _SENTENCE_END.split(text)]
    words = (found[row].split() for row in rows_not_seen(found, set()))
    return shuffled(each for each in words if 0 < len(each) <= _MOST_WORDS)


def derive(sentences: Sequence[list[str]], size: int) -> dict[str, Task]:
    """Build each task for which there are enough sentences, with at most `size` examples in balanced classes."""
    tasks = {"sentlen": _lengths(sentences, size), "bshift": _swaps(sentences, size)}
    return {name: _cut(units) for name, units in tasks.items() if len(units) >= _FEWEST}


def _lengths(sentences: Sequence[list[str]], size: int) -> list[tuple[str, ...]]:
    """Sort sentences by length into up to six equally full bins, and return tuples with one sentence of each bin."""
    lengths = sorted(map(len, sentences))
    edges: list[int] = []
    start = 0
    for left in range(_BINS, 1, -1):  # Equal lengths share a bin, so share out the rest again after each edge.
        last = start + max((len(lengths) - start) // left, _FEWEST) - 1
        start = bisect_left(lengths, lengths[last] + 1) if last < len(lengths) else last
        if len(lengths) - start < _FEWEST:
            break
        edges.append(lengths[last])
    bins: dict[int, list[str]] = defaultdict(list)
    for words in sentences:
        bins[bisect_left(edges, len(words))].append(" ".join(words))
    return list(zip(*(bins[key] for key in sorted(bins)), strict=False))[: size // len(bins)] if edges else []


def _swaps(sentences: Sequence[list[str]], size: int) -> list[tuple[str, ...]]:
    """Pair each sentence with a copy in which two adjacent words are swapped.

    The first word and words with punctuation stay, since a moved capital or full stop would give the swap away.
    """
    draw = Random(1).random
    seen: set[int] = set()
    examples: list[tuple[str, ...]] = []
    for words in sentences:
        if len(examples) == size // 2:
            break
        pairs = enumerate(pairwise(words[1:]), start=1)
        places = [at for at, pair in pairs if all(map(_is_word, pair))]
        if places:
            at = places[int(draw() * len(places))]
            both = " ".join(words), " ".join([*words[:at], words[at + 1], words[at], *words[at + 2 :]])
            if len(rows_not_seen(both, seen)) == 2:  # The two differ, and neither is in an earlier pair.
                examples.append(both)
    return examples


def _is_word(word: str) -> bool:
    return not any(category(letter)[0] in "PS" for letter in (word[0], word[-1]))


def _cut(units: Sequence[tuple[str, ...]]) -> Task:
    """Divide the units among the splits. A unit has one sentence of each class, and stays in one split."""
    first, second = round(0.6 * len(units)), round(0.75 * len(units))
    parts = units[:first], units[first:second], units[second:]
    classes = list(range(len(units[0])))
    return Task(*(Split([text for unit in part for text in unit], classes * len(part)) for part in parts))
