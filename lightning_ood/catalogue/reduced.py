"""The CPU suite: small benchmarks of style shift, new classes and close classes, for choosing and judging a detector.

A detector may be chosen on `NAME_dev`, and is then judged on `NAME`. Two benchmarks have no `NAME_dev`, so that they
are wholly new to it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lightning_ood.catalogue.benchmark import Listed
from lightning_ood.catalogue.entries.cross_task import NEWSGROUPS, WMT16
from lightning_ood.catalogue.entries.intents import CLINC, ROSTD
from lightning_ood.catalogue.entries.news import NEWS_CATEGORY
from lightning_ood.catalogue.entries.pairs import PAWS, PIT
from lightning_ood.catalogue.entries.sentiment import IMDB, SST2
from lightning_ood.catalogue.entries.toxicity import JIGSAW
from lightning_ood.catalogue.loading import Need
from lightning_ood.catalogue.open_set import BANKING
from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.sampling import capped, shuffled
from lightning_ood.corpus.splits import Corpus, Split
from lightning_ood.texts import copy_key, rows_not_seen

_CAPS = {"validation": 500, "test": 900, "ood": 600}
_TESTED_ELSEWHERE = Path(__file__).with_name("tested_elsewhere.txt")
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
    """

    published: bool = False
    train: int = 3000
    hidden: Callable[[Sequence[str]], Collection[str]] | None = None
    shorten: Callable[[str], str] = str

    note = "reduced for a CPU, with the untouched part of its test and OOD texts"

    @property
    def trains_on(self) -> str:
        return self.name

    def load(self) -> Corpus:
        whole = super().load()
        hidden = set(self.hidden(whole.classes) if self.hidden else ())
        classes = [name for name in whole.classes if name not in hidden]

        def rows_of(split: Split, names: Sequence[str]) -> Split:
            pairs = zip(map(self.shorten, split.texts), split.labels or [], strict=True)
            kept = [(text, whole.classes[label]) for text, label in pairs if text and whole.classes[label] in names]
            return Split([text for text, _ in kept], [names.index(name) for _, name in kept])

        ood = whole.ood | ({"hidden": Split(rows_of(whole.test, sorted(hidden)).texts)} if hidden else {})
        corpus = replace(
            whole,
            classes=classes,
            train=rows_of(whole.train, classes),
            validation=rows_of(whole.validation, classes),
            test=self._scored(rows_of(whole.test, classes)),
            ood={name: self._scored(split) for name, split in ood.items()},
            departures=[*whole.departures, self.note],
        )
        return replace(capped(corpus, {"train": self.train, **_CAPS}, seed=0), departures=corpus.departures)

    def _scored(self, split: Split) -> Split:
        """Keep the texts with an odd hash. The package's own detector was chosen on the others."""
        return split.take([row for row in rows_not_seen(split.texts, set()) if copy_key(split.texts[row]) % 2])


@dataclass(eq=False)
class Development(Reduced):
    """A benchmark to tune on. It has no text of any benchmark's test split or OOD set, not even for training.

    Its test split is held out from the data set's training split. `ood` must name splits that nothing is tested on.
    """

    note = "reduced for a CPU, with test and OOD texts from training and validation files"

    @property
    def needs(self) -> list[Need]:
        """All splits of each data set, since copies of the test texts have to be found."""
        data_sets = [need.data_set for need in super().needs]
        return [Need(each, list(each.layouts[0].parts)) for each in data_sets]

    def corpus_of(self, rows: dict[str, dict[str, list[Example]]], departures: list[str]) -> Corpus:
        usable = {(self.data_set.name, "train"), (self.data_set.name, "validation")}
        usable |= {(data_set.name, split) for data_set, split in self.ood.values()}
        tested = {int(line) for line in _TESTED_ELSEWHERE.read_text().splitlines() if not line.startswith("#")}
        for name, splits in rows.items():
            for split in splits.keys() - {"train", "validation"}:
                if (name, split) not in usable:
                    tested |= {key for row in splits[split] for key in _keys(row)}
        kept: dict[str, dict[str, list[Example]]] = defaultdict(dict)
        for name, split in usable:
            kept[name][split] = [row for row in rows[name][split] if tested.isdisjoint(_keys(row))]
        own = kept[self.data_set.name]
        own["test"] = [row for row in own["train"] if _is_held_out(row)]
        own["train"] = [row for row in own["train"] if not _is_held_out(row)]
        own["validation"] = [row for row in own["validation"] if not _is_held_out(row)]
        return super().corpus_of(kept, departures)

    def _scored(self, split: Split) -> Split:
        return split.take(rows_not_seen(split.texts, set()))


def _keys(row: Example) -> list[int]:
    return [copy_key(text) for text in (row.text, row.second) if text]


def _is_held_out(row: Example) -> bool:
    """Decide by the text's hash, so that its copies go with it. It holds for a third of the texts."""
    return copy_key(row.text) % 3 == 0


def _half(classes: Sequence[str]) -> list[str]:
    return shuffled(classes)[: len(classes) // 2]


_SUITE = [
    Reduced("cpu_sst2", SST2, {"imdb": (IMDB, "test"), "wmt16": (WMT16, "test")}),
    Reduced("cpu_clinc", CLINC, {"clinc_ood": (CLINC, "ood")}, train=6000),
    Reduced("cpu_rostd", ROSTD, {"rostd_ood": (ROSTD, "ood")}),
    Reduced("cpu_news", NEWS_CATEGORY, {"news_category_ood": (NEWS_CATEGORY, "ood")}),
    Reduced("cpu_clinc_half", CLINC, {}, hidden=_half),
    Reduced("cpu_jigsaw", JIGSAW, {"tweets": (PIT, "test")}, train=1600),
    Reduced("cpu_20ng", NEWSGROUPS, {}, train=2000, hidden=lambda _: _SIBLINGS, shorten=opening),
    # WMT16 has only test texts, and the OOD texts of CLINC and News Category are all tested on.
    Development("cpu_sst2_dev", SST2, {"imdb": (IMDB, "validation"), "paws": (PAWS, "train")}),
    Development("cpu_clinc_dev", CLINC, {}, train=6000, hidden=lambda _: BANKING.split()),
    Development("cpu_rostd_dev", ROSTD, {"rostd_ood": (ROSTD, "ood_validation")}),
    Development("cpu_news_dev", NEWS_CATEGORY, {}, hidden=lambda classes: classes[3:]),
    Development("cpu_clinc_half_dev", CLINC, {}, hidden=_half),
]
REDUCED = {each.name: each for each in _SUITE}
