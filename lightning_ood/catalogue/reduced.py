"""The CPU suite: small benchmarks of style shift, new classes and close classes, for choosing and judging a detector.

Every test and OOD text belongs to one of two parts. `NAME_dev` has the part that a detector may be chosen on, and
`NAME` the part that it is then judged on. Two benchmarks have no development part, so that they are wholly new to it.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from lightning_ood.catalogue.benchmark import Listed
from lightning_ood.catalogue.entries.cross_task import NEWSGROUPS, WMT16
from lightning_ood.catalogue.entries.intents import CLINC, ROSTD
from lightning_ood.catalogue.entries.news import NEWS_CATEGORY
from lightning_ood.catalogue.entries.pairs import PIT
from lightning_ood.catalogue.entries.sentiment import IMDB, SST2
from lightning_ood.catalogue.entries.toxicity import JIGSAW
from lightning_ood.corpus.sampling import capped, shuffled
from lightning_ood.corpus.splits import Corpus, Split
from lightning_ood.texts import copy_key, rows_not_seen

_CAPS = {"validation": 500, "test": 900, "ood": 600}
_WORDS = 40
_QUOTED = re.compile(r"^\s*([>|:]|In article\b)|\b(writes|wrote|says|said):\s*$")
# Newsgroups that are hidden from training while a closely related one stays.
_SIBLINGS = (
    "comp.sys.mac.hardware",
    "rec.motorcycles",
    "rec.sport.hockey",
    "sci.electronics",
    "talk.politics.mideast",
    "talk.religion.misc",
)


def is_for_development(text: str) -> bool:
    """Decide from the text alone, so that a text that several benchmarks share is in the same part in all of them."""
    return copy_key(text) % 2 == 0


def opening(post: str) -> str:
    """Return a post's first words without its headers and quotations, or an empty string if little is left.

    >>> opening("From: a\\nSubject: Tyres\\n\\nIn article <1> b writes:\\n> Which?\\nI would take the wide ones.\\n")
    'I would take the wide ones.'
    """
    own = [line for line in post.partition("\n\n")[2].splitlines() if not _QUOTED.search(line)]
    words = " ".join(own).split()[:_WORDS]
    return " ".join(words) if len(words) >= 5 else ""


@dataclass(eq=False)
class Reduced(Listed):
    """A benchmark of the suite, cut from whole data sets.

    Attributes:
        train: How many training texts are kept.
        hidden: Picks the classes that leave training. Their test texts are the OOD set `hidden`.
        shorten: Applied to in-distribution texts. Those that it leaves empty are dropped.
        development: Whether it has the development part of the test and OOD texts, or the other part.
    """

    published: bool = False
    train: int = 3000
    hidden: Callable[[Sequence[str]], Collection[str]] | None = None
    shorten: Callable[[str], str] = str
    development: bool = False

    @property
    def trains_on(self) -> str:
        return self.name.removesuffix("_dev")

    def load(self) -> Corpus:
        whole = super().load()
        hidden = set(self.hidden(whole.classes) if self.hidden else ())
        classes = [name for name in whole.classes if name not in hidden]

        def rows_of(split: Split, names: Sequence[str]) -> Split:
            pairs = zip(map(self.shorten, split.texts), split.labels or [], strict=True)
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
        return replace(capped(corpus, {"train": self.train, **_CAPS}, seed=0), departures=corpus.departures)

    def _part(self, split: Split) -> Split:
        distinct = rows_not_seen(split.texts, set())
        return split.take([row for row in distinct if is_for_development(split.texts[row]) == self.development])


_WITH_DEVELOPMENT = [
    Reduced("cpu_sst2", SST2, {"imdb": (IMDB, "test"), "wmt16": (WMT16, "test")}),
    Reduced("cpu_clinc", CLINC, {"clinc_ood": (CLINC, "ood")}, train=6000),
    Reduced("cpu_rostd", ROSTD, {"rostd_ood": (ROSTD, "ood")}),
    Reduced("cpu_news", NEWS_CATEGORY, {"news_category_ood": (NEWS_CATEGORY, "ood")}),
    Reduced("cpu_clinc_half", CLINC, {}, hidden=lambda classes: shuffled(classes)[: len(classes) // 2]),
]
_SUITE = [
    *_WITH_DEVELOPMENT,
    Reduced("cpu_jigsaw", JIGSAW, {"tweets": (PIT, "test")}, train=1600),
    Reduced("cpu_20ng", NEWSGROUPS, {}, train=2000, hidden=lambda _: _SIBLINGS, shorten=opening),
    *(replace(each, name=f"{each.name}_dev", development=True) for each in _WITH_DEVELOPMENT),
]
REDUCED = {each.name: each for each in _SUITE}
