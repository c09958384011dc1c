"""A user's files, read into a corpus."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from lightning_ood.corpus.checks import check_ood_name
from lightning_ood.corpus.examples import Example, cell_text, checked_label, checked_text
from lightning_ood.corpus.own import HOLDOUT, own_corpus
from lightning_ood.corpus.splits import ID_SPLITS, Corpus, Split
from lightning_ood.errors import UserError
from lightning_ood.progress import progress
from lightning_ood.tables import ReadOptions, Table
from lightning_ood.tables.hub import open_source, splits_of
from lightning_ood.tables.table import is_blank, no_texts, same_name

# What data sets call each split.
_SPLIT_NAMES = {"validation": ("validation", "valid", "val", "dev")}


@dataclass
class CorpusFiles:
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
