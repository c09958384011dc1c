"""How a guard reads a text: the settings of `wording.read`, learnt from its training texts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from lightning_ood import wording
from lightning_ood.texts import copy_key
from lightning_ood.wording import Readings

_BYTES_A_TOKEN = 3  # Few texts in any script have fewer, so a part of this size per token is read whole.
_BOILERPLATE_SHARE, _BOILERPLATE_TEXTS = 0.05, 5


@dataclass(frozen=True)
class Reader:
    """Finds the request in a text.

    Attributes:
        part_bytes: The longest stretch that is encoded at once.
        boilerplate: The keys of sentences that say nothing about a text, such as a legal footer.
        by_sentence: Whether a single sentence can stand for a text. That is so if the training texts are short.
    """

    part_bytes: int
    boilerplate: frozenset[int] = frozenset()
    by_sentence: bool = True

    @classmethod
    def learnt_from(cls, texts: Sequence[str], labels: Sequence[object], max_length: int) -> "Reader":
        """A sentence is boilerplate if it stands beside others in many texts, and about as often in most classes."""
        keys = [{*map(wording.sentence_key, wording.split_sentences(text[: wording.MAX_CHARACTERS]))} for text in texts]
        found_in, sizes = defaultdict(list), Counter(labels)
        for own, label in zip(keys, labels, strict=True):
            for key in own if len(own) > 1 else ():
                found_in[key].append(label)
        boilerplate = set()
        for key, found in found_in.items():
            if len(found) >= max(_BOILERPLATE_TEXTS, _BOILERPLATE_SHARE * len(texts)):
                rates = [count / sizes[label] for label, count in Counter(found).items()]
                if 2 * sum(rate >= max(rates) / 3 for rate in rates) > len(sizes):
                    boilerplate.add(key)
        by_sentence = median(len(own - boilerplate) for own in keys) <= 2
        return cls(_BYTES_A_TOKEN * max_length, frozenset(boilerplate), by_sentence)

    def read(self, text: str) -> Readings:
        return wording.read(text, self.part_bytes, self.boilerplate, self.by_sentence)

    def key(self, text: str) -> int:
        """Return a hash that is equal for texts with the same request, however they are wrapped."""
        return self.key_of(self.read(text))

    @staticmethod
    def key_of(readings: Readings) -> int:
        return copy_key(" ".join(readings.whole))

    def settings(self) -> dict[str, object]:
        """Return the arguments of `wording.read`, as JSON values."""
        return {"part_bytes": self.part_bytes, "boilerplate": sorted(self.boilerplate), "by_sentence": self.by_sentence}
