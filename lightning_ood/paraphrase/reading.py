"""A user's own sentence pairs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lightning_ood.catalogue.registry import PAIR_SETS, usual_targets
from lightning_ood.corpus.checks import check_name
from lightning_ood.corpus.examples import Example, checked_label, checked_text
from lightning_ood.corpus.splits import Pairs
from lightning_ood.corpus.splitting import cut
from lightning_ood.errors import UserError
from lightning_ood.progress import progress
from lightning_ood.tables import ReadOptions
from lightning_ood.tables.hub import open_source
from lightning_ood.tables.table import Table, is_blank, no_texts

_LABELS = dict.fromkeys(["1", "1.0", "true", "yes"], 1) | dict.fromkeys(["0", "0.0", "false", "no"], 0)


@dataclass(frozen=True)
class PairReader:
    """`options.text_column` holds the first sentences."""

    options: ReadOptions
    text2_column: str
    label_column: str

    def read(self, source: str, split: str, labelled: bool = True) -> Pairs:
        """A file, or that split of a Hugging Face data set. Unless it is `labelled`, every label is 0."""
        firsts, seconds, labels = [], [], []
        with naming_the_first(), open_source(source, self.options, [split]) as table:
            second = second_column(table, self.text2_column)
            try:
                label = table.column(self.label_column) if labelled else None
            except UserError as error:
                raise UserError(f"{error} Name the column of labels, 1 or 0, with --label_column.") from None
            with progress(f"Reading {table.source}", "rows") as bar:
                for row in table:
                    bar.update()
                    if all(map(is_blank, row.values.values())):
                        continue
                    where, (text, fault) = table.where(row.number), table.text_in(row, second)
                    if fault:
                        raise UserError(fault)
                    firsts.append(checked_text(row.text, f"{where}, column {table.text_column!r}"))
                    seconds.append(checked_text(text, f"{where}, column {second!r}"))
                    labels.append(0 if label is None else _label(row.values[label], where))
        if not labels:
            raise no_texts(table.source)
        return Pairs(firsts, labels, seconds=seconds)


def _label(cell: object, where: str) -> int:
    written = checked_label(cell, where)
    if (label := _LABELS.get(str(written).casefold())) is None:
        raise UserError(
            f"{where}: the label is {written!r:.60}. Write 1, true or yes for a paraphrase, else 0, false or no."
        )
    return label


def cut_pairs(pairs: Pairs, wanted: Collection[str], seed: int, source: str) -> dict[str, Pairs]:
    """`train` and each wanted split. Copies of a pair, in either order, stay in one."""
    rows = zip(pairs.keys, pairs.labels, strict=True)
    examples = [Example(str(row), str(key), label) for row, (key, label) in enumerate(rows)]
    splits = cut(examples, wanted, seed, source)
    return {name: pairs.take([int(example.where) for example in split]) for name, split in splits.items()}


def targets_for(source: str, given: Sequence[str] | str | None) -> dict[str, str | None]:
    """What `data.targets` stands for: a list, entries joined by commas, or with None the source's usual ones."""
    if isinstance(given, str):
        given = [entry.strip() for entry in given.split(",") if entry.strip()]
    return target_files(usual_targets(source) if given is None else given)


def target_files(entries: Sequence[str]) -> dict[str, str | None]:
    """Each target's name and its file, or None for one of the catalogue. A file with no name goes by its stem.

    >>> target_files(["paws", "mine=a.csv", "data/tickets.xlsx"])
    {'paws': None, 'mine': 'a.csv', 'tickets': 'data/tickets.xlsx'}
    """
    targets: dict[str, str | None] = {}
    for entry in dict.fromkeys(entries):
        name, _, file = entry.partition("=")
        if not file and Path(entry).suffix:
            name, file = Path(entry).stem, entry
        try:
            reserved = ["train", "validation", "calibration", "test", "targets", *(PAIR_SETS if file else ())]
            check_name("a target", name, [*reserved, *targets])
        except UserError as error:
            raise UserError(f"{error} Give the file a name of your own, as in mine=FILE.") from None
        targets[name] = file or None
    return targets


@contextmanager
def naming_the_first() -> Iterator[None]:
    """Messages about a table's texts then name the option that commands on pairs have."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("--text_column", "--text1_column")) from error.__cause__


def second_column(table: Table, name: str) -> str:
    try:
        column = table.column(name)
    except UserError as error:
        raise UserError(f"{error} Name the column of second sentences with --text2_column.") from None
    if column == table.text_column:
        raise UserError(f"{table.source}: both sentences would come from {column!r}. Name two different columns.")
    return column
