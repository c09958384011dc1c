"""The open intent protocol (Zhang et al., 2021): a share of the classes is known, and all others are one open class."""

from dataclasses import dataclass

from lightning_ood.catalogue.benchmark import Listed
from lightning_ood.catalogue.entries.intents import CLINC
from lightning_ood.catalogue.entries.open_set import BANKING77
from lightning_ood.catalogue.loading import read_all
from lightning_ood.corpus.examples import Example, split_of
from lightning_ood.corpus.sampling import shuffled
from lightning_ood.corpus.splits import Corpus, Split

OPEN = "open"  # The name of the OOD set.
_VALIDATION_ROWS = 1000  # Cut from the training rows of all classes, where a data set has no validation split.


@dataclass(eq=False)
class OpenIntent(Listed):
    """Training and validation keep the known classes, and the whole test file is scored.

    Attributes:
        percent: Of the classes that are known.
        draw: Seeds which classes those are.
    """

    published: bool = False
    percent: int = 50
    draw: int = 0

    @property
    def trains_on(self) -> str:
        return self.name

    def load(self) -> Corpus:
        found, departures = read_all(self.needs, f"The benchmark {self.name!r}")
        rows = found[self.data_set.name]
        if "validation" not in rows:
            mixed = shuffled(rows["train"])
            rows |= {"validation": mixed[:_VALIDATION_ROWS], "train": mixed[_VALIDATION_ROWS:]}
        names = sorted({str(row.label) for row in rows["train"]})
        known = sorted(shuffled(names, self.draw)[: round(len(names) * self.percent / 100)])

        def known_of(split: str) -> Split:
            return split_of((row for row in rows[split] if row.label in known), known)

        outside: list[Example] = [row for split, own in rows.items() if split.startswith("ood") for row in own]
        outside += [row for row in rows["test"] if row.label not in known]
        return Corpus(
            classes=known,
            train=known_of("train"),
            validation=known_of("validation"),
            test=known_of("test"),
            ood={OPEN: Split([row.text for row in outside])},
            departures=departures,
        )


_SPLITS = [
    (BANKING77, ("train", "test")),
    (CLINC, ("train", "validation", "test", "ood", "ood_train", "ood_validation")),
]
OPEN_INTENT = {
    name: OpenIntent(name, data_set, {}, splits, percent=percent)
    for data_set, splits in _SPLITS
    for percent in (25, 50, 75)
    for name in [f"open_{data_set.name}_{percent}"]
}
