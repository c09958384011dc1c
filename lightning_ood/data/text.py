"""Single texts as a LightningDataModule: a benchmark, or a user's own files."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from lightning_ood.catalogue import Benchmark, get_benchmark
from lightning_ood.catalogue.open_intent import OpenIntent
from lightning_ood.corpus.out_of_scope import named_labels, out_of_scope_labels, set_apart
from lightning_ood.corpus.own import OUT_OF_SCOPE, CorpusFiles, examples_of, own_corpus
from lightning_ood.corpus.sampling import capped
from lightning_ood.corpus.spellings import with_one_spelling
from lightning_ood.corpus.splits import ID_SPLITS, Corpus, Label, Split, check_ood_name, checked_corpus
from lightning_ood.data.base import BaseData
from lightning_ood.errors import UserError
from lightning_ood.files import digest
from lightning_ood.tables import ReadOptions
from lightning_ood.tables.hub import source_names


class TextData(BaseData):
    """The base of the DataModules of single texts."""

    @abstractmethod
    def read(self) -> Corpus:
        """Return the corpus before any caps."""

    @cached_property
    def corpus(self) -> Corpus:
        return capped(self.read(), self.caps, self.sample_seed)

    @property
    def classes(self) -> list[str]:
        return self.corpus.classes

    def recipe(self) -> dict[str, Any]:
        recipe, origin = super().recipe(), self.corpus.origin
        if labels := origin.out_of_scope_labels:  # No split's name has a space.
            texts = [row.text for row in origin.out_of_scope_rows]
            recipe["splits"]["out-of-scope examples"] = f"{len(texts)} texts, {digest([labels, texts])}"
        return recipe | {"classes": self.classes}

    def setup(self, stage: str) -> None:
        """Refuse to train or measure where the training rows stand in for a held-out split."""
        origin = self.corpus.origin
        if stage == "predict" or (stage == "fit" and self.trainer and self.trainer.max_epochs == 0):
            return
        if origin.stands_in("test" if stage == "test" else "validation"):
            raise UserError(str(origin.too_few))


class BenchmarkData(TextData):
    """The in-distribution splits and OOD sets of a benchmark.

    Args:
        benchmark: A name that `lightning datasets` lists, or the `class_path` of a `Benchmark` of your own.
        batch_size: The global batch, which is shared among the devices.
        caps: The most texts to keep of each named split, such as `{train: 2000, imdb: 500}`. `ood` stands for
            every OOD set. A cap is recorded as a departure.
        sample_seed: Chooses the texts that caps keep, and the known classes of an open intent benchmark. It is apart
            from the run's seed, so all seeds see the same data.
    """

    def __init__(
        self,
        benchmark: Benchmark | str,
        batch_size: int = 16,
        caps: dict[str, int | None] | None = None,
        sample_seed: int = 0,
    ) -> None:
        super().__init__(batch_size, caps, sample_seed)
        self.benchmark = get_benchmark(benchmark) if isinstance(benchmark, str) else benchmark
        if isinstance(self.benchmark, OpenIntent):
            self.benchmark = replace(self.benchmark, draw=sample_seed)
        self.name, self.published = self.benchmark.name, self.benchmark.published

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | ({"draw": self.sample_seed} if isinstance(self.benchmark, OpenIntent) else {})

    def read(self) -> Corpus:
        return checked_corpus(self.benchmark.load(), type(self.benchmark).__name__)


def epochs_for(rows: int, batch_size: int) -> int:
    """Return enough epochs for a new head and the encoder to settle, which takes about 300 steps.

    >>> [epochs_for(rows, 16) for rows in (15, 600, 10_000)]
    [30, 8, 4]
    """
    return min(max(math.ceil(300 / math.ceil(rows / batch_size)), 4), 30)


class CorpusData(TextData):
    """A user's own corpus, which `source` returns when it is first needed."""

    name, published = "custom", False

    def __init__(
        self,
        source: Callable[[], Corpus],
        batch_size: int = 16,
        caps: dict[str, int | None] | None = None,
        sample_seed: int = 0,
    ) -> None:
        super().__init__(batch_size, caps, sample_seed)
        self._source = source

    def read(self) -> Corpus:
        return self._source()

    def default_epochs(self) -> int:
        return epochs_for(len(self.corpus.train), self.batch_size)


class ListData(CorpusData):
    """Texts and labels that are in memory, as lists or columns. Missing splits are cut from the training texts.

    Args:
        texts: The training texts.
        labels: A string or number for each. The attribute `classes` has their names, for a `Classifier`.
        validation: A pair `(texts, labels)`, which selects the best epoch and scales the parts of a fusion.
        test: Likewise, for measuring.
        calibration: Familiar texts that no model is trained on, for a guard's p-values.
        ood: Out-of-distribution texts by name, for `OODTracker`.
        batch_size: The global batch, which is shared among the devices.
        sample_seed: Chooses the splits that are cut.
        out_of_scope_label: A label, or a list, whose rows are no class but form the OOD set `out_of_scope`. Reserved
            labels such as `oos` count too, unless you give an empty list.
    """

    def __init__(
        self,
        texts: Iterable[str],
        labels: Iterable[Label] | None = None,
        *,
        validation: tuple[Iterable[str], Iterable[Label] | None] | None = None,
        test: tuple[Iterable[str], Iterable[Label] | None] | None = None,
        calibration: Iterable[str] | None = None,
        ood: Mapping[str, Iterable[str]] | None = None,
        batch_size: int = 16,
        sample_seed: int = 0,
        out_of_scope_label: Label | Iterable[Label] | None = None,
    ) -> None:
        given, sets = examples_of(texts, labels, None, calibration), dict[str, Split]()
        for name, pair in {"validation": validation, "test": test}.items():
            if pair is not None:
                if len(pair) != 2 or isinstance(pair[0], str):
                    raise UserError(f"`{name}` takes a pair: (texts, labels).")
                given[name] = examples_of(*pair, None, None, prefix=f"{name} ")["train"]
        for name, own in (ood or {}).items():
            check_ood_name(name, sets)
            sets[name] = Split([row.text for row in examples_of(own, None, None, None, prefix=f"{name} ")["train"]])
        given = with_one_spelling(given)
        rows = [row for split in given.values() for row in split]
        outside = out_of_scope_labels((row.class_name for row in rows), named_labels(out_of_scope_label))
        if outside_rows := set_apart(rows, outside)[1].rows:
            sets.setdefault(OUT_OF_SCOPE, Split([row.text for row in outside_rows]))
        given = {name: set_apart(split, outside)[0] for name, split in given.items()}
        if emptied := [name for name, split in given.items() if not split]:
            raise UserError(f"Every {emptied[0]} row is out of scope. Add rows of the classes, or give these as `ood`.")
        corpus = own_corpus(given, "`texts`", sample_seed)
        super().__init__(partial(replace, corpus, ood=sets), batch_size)


class CustomData(CorpusData):
    """Your own texts. Missing splits are cut from `train`.

    Each source is a file, a folder or `hf://datasets/NAME`, or a list of these, which are all read.

    Args:
        train: Texts and labels. A data set brings its own validation and test splits, if they have labels.
        validation: Selects the best epoch, and scales the parts of the detector.
        calibration: Familiar texts that no model was trained on, for the p-values. They need no labels.
        test: Measures accuracy and the rejection of familiar texts.
        ood: Out-of-scope texts to measure detection on, by name, as in `--data.ood.spam spam.csv`.
        holdout_classes: Classes to hide from training and use as the OOD set `holdout`: names, or how many to draw.
        text_column: In any letter case, like the other columns.
        label_column: With null, or a `train` that has no column but the texts, the guard only detects.
        group_column: Rows with the same value, such as one customer's, stay in one split.
        report_column: The test texts' rejection rate is also reported by this column, such as the language.
        sheet: The sheet of a workbook.
        encoding: The files' encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        format: The files' format, if their suffix does not tell it.
        batch_size: The global batch, which is shared among the devices.
        caps: The most texts to keep of each named split, such as `{train: 2000}`.
        sample_seed: Chooses the splits, the drawn classes and what caps keep. It is apart from the run's seed.
        ignore_row_order: Cut the same splits whatever the order of the rows in `train`.
        out_of_scope_label: A label, or a list, whose rows are no class but teach the default guard what to reject. Such
            rows need not exist. Those of `test`, or without it a fifth of them, form the OOD set `out_of_scope`.
            Reserved labels such as `oos` and `nlu_fallback` count too, unless you give an empty list.
    """

    def __init__(
        self,
        train: list[str] | str | None = None,
        validation: list[str] | str | None = None,
        calibration: list[str] | str | None = None,
        test: list[str] | str | None = None,
        ood: dict[str, list[str] | str] | None = None,
        holdout_classes: int | list[str | int] | str | None = None,
        text_column: str = "text",
        label_column: str | None = "label",
        group_column: str | None = None,
        report_column: str | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
        format: str | None = None,
        batch_size: int = 16,
        caps: dict[str, int | None] | None = None,
        sample_seed: int = 0,
        ignore_row_order: bool = False,
        out_of_scope_label: str | int | list[str | int] | None = None,
    ) -> None:
        if not train:
            raise UserError("Name your training data: --data.train FILE, with the columns `text` and `label`.")
        named = dict(zip(ID_SPLITS, (train, validation, calibration, test), strict=True))
        if isinstance(holdout_classes, str):
            holdout_classes = [name for name in holdout_classes.split(",") if name.strip()]
        holdout = holdout_classes or []
        files = CorpusFiles(
            {name: source_names(given, name) for name, given in named.items() if given},
            {name: source_names(given, f"ood.{name}") for name, given in (ood or {}).items()},
            holdout if isinstance(holdout, int) else [str(name).strip() for name in holdout],
            ReadOptions(text_column, sheet, encoding, format),
            label_column,
            group_column,
            report_column,
            sample_seed,
            ignore_row_order,
            named_labels(out_of_scope_label, "data.out_of_scope_label"),
        )
        super().__init__(files.read, batch_size, caps, sample_seed)
