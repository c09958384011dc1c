"""Sentence pairs as a LightningDataModule."""

from collections import Counter
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Self

from lightning_ood.catalogue.registry import PAIR_SETS, load_pairs
from lightning_ood.catalogue.targets import targets_for
from lightning_ood.corpus.examples import pairs_of
from lightning_ood.corpus.pairs import PairCorpus, PairReader, prepared
from lightning_ood.corpus.sampling import cut
from lightning_ood.corpus.splits import Pairs
from lightning_ood.data.base import BaseData
from lightning_ood.encoders.pairs import words
from lightning_ood.errors import UserError
from lightning_ood.tables import ReadOptions
from lightning_ood.tables.hub import source_names

_MOST_WORDS = 50_000


class PairData(BaseData):
    """A source of labelled pairs to train on, and targets to test on. The source's own test split is always one.

    Args:
        benchmark: The source: `qqp`, `paws`, `pit`, or the shipped sample `questions`.
        train: One or more files of your own pairs, in place of `benchmark`. Missing splits are cut from them.
        validation: Pairs like those of `train`, on which λ is fitted and C is chosen.
        test: The test split that goes with `train`.
        calibration: Labelled pairs like those that you will score, to choose C on instead.
        targets: Names that `lightning datasets` lists, or NAME=FILE. By default, the paper's four for one of its own.
        text1_column: In any letter case, like the other columns.
        text2_column: The second sentences.
        label_column: 1, true or yes for a paraphrase, and otherwise 0, false or no.
        sheet: The sheet of a workbook.
        encoding: The files' encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        format: The files' format, if their suffix does not tell it.
        batch_size: The global batch, which is shared among the devices.
        caps: The most pairs to keep of each named split, such as `{train: 4000}`. `targets` stands for every target.
        sample_seed: Chooses the splits and what caps keep. It is apart from the run's seed.
    """

    def __init__(
        self,
        benchmark: str | None = None,
        train: list[str] | str | None = None,
        validation: list[str] | str | None = None,
        test: list[str] | str | None = None,
        calibration: list[str] | str | None = None,
        targets: list[str] | str | None = None,
        text1_column: str = "text1",
        text2_column: str = "text2",
        label_column: str = "label",
        sheet: str | None = None,
        encoding: str | None = None,
        format: str | None = None,
        batch_size: int = 32,
        caps: dict[str, int | None] | None = None,
        sample_seed: int = 0,
    ) -> None:
        super().__init__(batch_size, caps, sample_seed)
        if not train and (validation or test or not benchmark):
            raise UserError(
                "Name your training pairs: --data.train FILE, with the columns `text1`, `text2` and `label`. Or name "
                "a benchmark alone, as in --data.benchmark qqp."
            )
        self.name = "custom" if train else str(benchmark)
        self.published = self.name in PAIR_SETS and PAIR_SETS[self.name].published
        self.label: int | None = None  # The only class that the loaders yield, if any.
        self.labelled_targets = True  # Otherwise, labels are read only for the source's own splits.
        files = {"train": train, "validation": validation, "test": test, "calibration": calibration}
        self._files = {name: source_names(given, name) for name, given in files.items() if given}
        self._targets = targets_for(self.name, targets)
        self._reader = PairReader(
            ReadOptions(text1_column, sheet, encoding, format, pairs=True), text2_column, label_column
        )

    @cached_property
    def corpus(self) -> PairCorpus:
        examples = {
            name: [row for file in files for row in self._reader.examples(file, name)]
            for name, files in self._files.items()
        }
        targets = {
            name: file and self._reader.read(file, "test", self.labelled_targets)
            for name, file in self._targets.items()
        }
        wanted = {name: ["test"] for name, pairs in targets.items() if not pairs}
        source = " and ".join(self._files.get("train", []))
        listed, departures = load_pairs(wanted if source else wanted | {self.name: ["train", "validation", "test"]})
        if source:
            examples |= cut(examples["train"], {"validation", "test"} - set(examples), self.sample_seed, source)
        own = {name: pairs_of(split) for name, split in examples.items()} | ({} if source else listed[self.name])
        tests = {"test" if source else self.name: own.pop("test")}
        for name in [name for name in targets if name not in tests]:
            pairs = targets[name] or listed[name]["test"]
            tests[name] = pairs if self.labelled_targets else replace(pairs, labels=[0] * len(pairs))
        corpus = PairCorpus(targets=tests, departures=departures, **own)
        return prepared(corpus, self.caps, self.sample_seed, source or self.name, listed=not source)

    @cached_property
    def vocabulary(self) -> list[str]:
        """The words that occur at least twice in the training pairs. Rarer ones train the unknown-word token."""
        counts = Counter(word for pair in self.corpus.train.pairs for text in pair for word in words(text))
        return [word for word, count in counts.most_common(_MOST_WORDS) if count > 1]

    def split(self, name: str) -> Pairs:
        pairs: Pairs = getattr(self.corpus, name)
        return pairs.of_class(None if name == "test" else self.label)

    def default_epochs(self) -> int:
        return 10 if self.name == "pit" else 5

    def fresh_copy(self, corpus: PairCorpus | None = None) -> Self:
        """Return a copy for training another model, without reading the data again. Call it before any training."""
        corpus = corpus or self.corpus
        other = copy(self)
        other.corpus = corpus
        return other
