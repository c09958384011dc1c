"""A user's own files, or a Hugging Face data set, as a LightningDataModule."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from lightning_ood.catalogue import Benchmark, Corpus, Split
from lightning_ood.catalogue.benchmark import ID_SPLITS
from lightning_ood.catalogue.checks import check_ood_name
from lightning_ood.catalogue.examples import Example, cell_text, checked_label, checked_text
from lightning_ood.catalogue.own import HOLDOUT, own_corpus
from lightning_ood.data.datamodule import BenchmarkData
from lightning_ood.data.hub import open_source, splits_of
from lightning_ood.errors import UserError
from lightning_ood.progress import progress
from lightning_ood.tables import ReadOptions, Table
from lightning_ood.tables.table import is_blank, no_texts, same_name

# What data sets call each split.
_SPLIT_NAMES = {"validation": ("validation", "valid", "val", "dev")}


class Own(Benchmark):
    name = "custom"

    def __init__(self, read: Callable[[], Corpus]) -> None:
        self._read = read

    def load(self) -> Corpus:
        return self._read()


def epochs_for(rows: int, batch_size: int) -> int:
    """Enough for a new head and the encoder to settle, which takes about 300 steps however few the texts are.

    >>> [epochs_for(rows, 16) for rows in (15, 600, 10_000)]
    [30, 8, 4]
    """
    return min(max(math.ceil(300 / math.ceil(rows / batch_size)), 4), 30)


class CustomData(BenchmarkData):
    """Your own texts. Each source is a file or a Hugging Face data set. Missing splits are cut from `train`.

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
    """

    def __init__(
        self,
        train: str | None = None,
        validation: str | None = None,
        calibration: str | None = None,
        test: str | None = None,
        ood: dict[str, str] | None = None,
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
    ) -> None:
        if not train:
            raise UserError("Name your training data: --data.train FILE, with the columns `text` and `label`.")
        named = dict(zip(ID_SPLITS, (train, validation, calibration, test), strict=True))
        if isinstance(holdout_classes, str):
            holdout_classes = [name for name in holdout_classes.split(",") if name.strip()]
        files = _Files(
            {name: str(source) for name, source in named.items() if source},
            ood or {},
            holdout_classes
            if isinstance(holdout_classes, int)
            else [str(name).strip() for name in holdout_classes or []],
            ReadOptions(text_column, sheet, encoding, format),
            label_column,
            group_column,
            report_column,
            sample_seed,
        )
        super().__init__(Own(files.read), batch_size, caps, sample_seed)

    def default_epochs(self) -> int:
        return epochs_for(len(self.corpus.train), self.batch_size)


@dataclass
class _Files:
    sources: Mapping[str, str]
    ood: Mapping[str, str]
    holdout: Collection[str] | int
    options: ReadOptions
    label_column: str | None
    group_column: str | None
    report_column: str | None
    seed: int

    def read(self) -> Corpus:
        for name in self.ood:
            check_ood_name(name, [*set(self.ood) - {name}, *[HOLDOUT] * bool(self.holdout)])
        sources = self._with_own_splits()
        given: dict[str, list[Example]] = {}
        for name, source in sources.items():
            with open_source(source, self.options, _SPLIT_NAMES.get(name, [name])) as table:
                if name == "train":
                    bare = len(table.columns) == 1 and self.label_column == "label"
                    label_column = None if bare else self.label_column
                given[name] = _examples(
                    table,
                    # Calibration texts need labels only so that hidden classes can be taken out.
                    _label_column(table, label_column, name) if name != "calibration" or self.holdout else None,
                    _column(table, self.group_column, required=name == "train"),
                    _column(table, self.report_column, required=name == ("test" if "test" in sources else "train")),
                )
        ood = {}
        for name, source in self.ood.items():
            with open_source(str(source), self.options, [name, "test"]) as table:
                ood[name] = Split([example.text for example in _examples(table)])
        corpus = own_corpus(given, sources["train"], self.seed, self.holdout, tag_column=self.report_column)
        return replace(corpus, ood=ood | corpus.ood)

    def _with_own_splits(self) -> dict[str, str]:
        """The named sources, and a data set's further splits. Some publish their test split without its labels."""
        sources, train = dict(self.sources), self.sources["train"]
        own = splits_of(train)
        for name in ID_SPLITS:
            split = next((split for split in _SPLIT_NAMES.get(name, [name]) if split in own), None)
            if split and name not in sources and "train" in own:
                with open_source(f"{train}#{split}", self.options, []) as table:
                    label = _column(table, self.label_column, required=False)
                    if not label or name == "calibration" or not all(is_blank(row.values[label]) for row in table):
                        sources[name] = f"{train}#{split}"
        return sources


def _column(table: Table, name: str | None, required: bool) -> str | None:
    return table.column(name) if name and (required or any(same_name(each, name) for each in table.columns)) else None


def _label_column(table: Table, name: str | None, split: str) -> str | None:
    try:
        return _column(table, name, required=True)
    except UserError as error:
        remedy = "Name the labels' column with --data.label_column, or set that to null to train on texts alone."
        if split == "calibration":
            remedy = "Hidden classes must be taken out of the calibration texts. Label them, or leave that file out."
        raise UserError(f"{error} {remedy}") from None


def _examples(
    table: Table, label: str | None = None, group: str | None = None, tag: str | None = None
) -> list[Example]:
    examples = []
    with progress(f"Reading {table.source}", "rows") as bar:
        for row in table:
            if not all(map(is_blank, row.values.values())):
                where = table.where(row.number)
                text = checked_text(row.text, where)
                cells = (cell_text(row.values[column]) if column else None for column in (group, tag))
                examples.append(
                    Example(where, text, checked_label(row.values[label], where) if label else None, *cells)
                )
            bar.update()
    if not examples:
        raise no_texts(table.source)
    return examples
