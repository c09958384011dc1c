"""The CPU suite: small benchmarks of style shift, new classes and close classes, for choosing and judging a detector.

Every test and OOD text belongs to one of two parts. `NAME_dev` has the part that a detector may be chosen on, and
`NAME` the part that it is then judged on. Two benchmarks have no development part, so that they are wholly new to it.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random

from lightning_ood.catalogue.entries.cross_task import NEWSGROUPS, WMT16
from lightning_ood.catalogue.entries.intents import CLINC, ROSTD
from lightning_ood.catalogue.entries.news import NEWS_CATEGORY
from lightning_ood.catalogue.entries.pairs import PIT
from lightning_ood.catalogue.entries.sentiment import IMDB, SST2
from lightning_ood.catalogue.entries.toxicity import JIGSAW
from lightning_ood.catalogue.layout import DataSet
from lightning_ood.catalogue.listed import Listed
from lightning_ood.corpus.sampling import capped
from lightning_ood.corpus.splits import Corpus, Split
from lightning_ood.texts import copy_key, rows_not_seen

_CAPS = {"validation": 500, "test": 900, "ood": 600}
_WORDS = 40
_SIBLINGS = (
    "comp.sys.mac.hardware",
    "rec.motorcycles",
    "rec.sport.hockey",
    "sci.electronics",
    "talk.politics.mideast",
    "talk.religion.misc",
)


def is_for_development(text: str) -> bool:
    """It goes by the text alone, so a text that several benchmarks share is on the same side in all of them."""
    return copy_key(text) % 2 == 0


def random_half(classes: Sequence[str]) -> list[str]:
    draw = Random(0).random
    return sorted(classes, key=lambda _: draw())[: len(classes) // 2]


def opening(post: str) -> str:
    """A post's first words, without its headers and what it quotes. Empty if little is left.

    >>> opening("From: a\\nSubject: Tyres\\n\\nIn article <1> b writes:\\n> Which?\\nI would take the wide ones.\\n")
    'I would take the wide ones.'
    """
    own = [line for line in post.partition("\n\n")[2].splitlines() if not _QUOTED.search(line)]
    words = " ".join(own).split()[:_WORDS]
    return " ".join(words) if len(words) >= 5 else ""


_QUOTED = re.compile(r"^\s*([>|:]|In article\b)|\b(writes|wrote|says|said):\s*$")


@dataclass(frozen=True)
class Reduction:
    """How a benchmark of the suite is cut from whole data sets.

    Attributes:
        hidden: Picks the classes that leave training. Their test texts are the OOD set `hidden`.
        shorten: Applied to in-distribution texts. Those that it leaves empty are dropped.
        held_out: Whether it has no development part.
    """

    data_set: DataSet
    ood: Mapping[str, tuple[DataSet, str]]
    train: int = 3000
    hidden: Callable[[Sequence[str]], Collection[str]] | None = None
    shorten: Callable[[str], str] = str
    held_out: bool = False


class Reduced(Listed):
    def __init__(self, name: str, reduction: Reduction, development: bool) -> None:
        super().__init__(name, reduction.data_set, reduction.ood, published=False)
        self.reduction = reduction
        self.development = development
        self.trains_on = name.removesuffix("_dev")

    def load(self) -> Corpus:
        whole, how = super().load(), self.reduction
        hidden = set(how.hidden(whole.classes) if how.hidden else ())
        classes = [name for name in whole.classes if name not in hidden]

        def rows_of(split: Split, names: Sequence[str]) -> Split:
            pairs = zip(map(how.shorten, split.texts), split.labels or [], strict=True)
            kept = [(text, whole.classes[label]) for text, label in pairs if text and whole.classes[label] in names]
            return Split([text for text, _ in kept], [names.index(name) for _, name in kept])

        ood = whole.ood | ({"hidden": Split(rows_of(whole.test, sorted(hidden)).texts)} if hidden else {})
        part = "development" if self.development else "untouched"
        corpus = replace(
            whole,
            classes=classes,
            train=rows_of(whole.train, classes),
            validation=rows_of(whole.validation, classes),
            test=self._part(rows_of(whole.test, classes)),
            ood={name: self._part(split) for name, split in ood.items()},
            departures=[*whole.departures, f"reduced for a CPU, with the {part} part of its test and OOD texts"],
        )
        return replace(capped(corpus, {"train": how.train, **_CAPS}, seed=0), departures=corpus.departures)

    def _part(self, split: Split) -> Split:
        distinct = rows_not_seen(split.texts, set())
        return split.take([row for row in distinct if is_for_development(split.texts[row]) == self.development])


_SUITE = {
    "cpu_sst2": Reduction(SST2, {"imdb": (IMDB, "test"), "wmt16": (WMT16, "test")}),
    "cpu_jigsaw": Reduction(JIGSAW, {"tweets": (PIT, "test")}, train=1600, held_out=True),
    "cpu_clinc": Reduction(CLINC, {"clinc_ood": (CLINC, "ood")}, train=6000),
    "cpu_rostd": Reduction(ROSTD, {"rostd_ood": (ROSTD, "ood")}),
    "cpu_news": Reduction(NEWS_CATEGORY, {"news_category_ood": (NEWS_CATEGORY, "ood")}),
    "cpu_clinc_half": Reduction(CLINC, {}, hidden=random_half),
    "cpu_20ng": Reduction(NEWSGROUPS, {}, train=2000, hidden=lambda _: _SIBLINGS, shorten=opening, held_out=True),
}
REDUCED = {name: Reduced(name, how, development=False) for name, how in _SUITE.items()}
REDUCED |= {f"{name}_dev": Reduced(f"{name}_dev", how, True) for name, how in _SUITE.items() if not how.held_out}
