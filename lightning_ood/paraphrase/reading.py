"""A user's own sentence pairs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lightning_ood.catalogue.registry import PAIR_SETS, usual_targets
from lightning_ood.corpus.examples import Example, pairs_of, read_examples
from lightning_ood.corpus.splits import Pairs, check_name
from lightning_ood.errors import UserError
from lightning_ood.tables import ReadOptions
from lightning_ood.tables.hub import open_source
from lightning_ood.tables.table import Table

_LABELS = dict.fromkeys(["1", "1.0", "true", "yes"], 1) | dict.fromkeys(["0", "0.0", "false", "no"], 0)


@dataclass(frozen=True)
class PairReader:
    """Reads a user's sentence pairs. `options.text_column` is the column of first sentences."""

    options: ReadOptions
    text2_column: str
    label_column: str

    def examples(self, source: str, split: str, labelled: bool = True) -> list[Example]:
        """Read a file, or that split of a Hugging Face data set. Unless `labelled`, the labels are not read."""
        with naming_the_first(), open_source(source, self.options, [split]) as table:
            second = second_column(table, self.text2_column)
            if not labelled:
                return read_examples(table, second=second)
            label = table.column(self.label_column, "Name the column of labels, 1 or 0, with --label_column.")
            return [_with_binary_label(example) for example in read_examples(table, label, second=second)]

    def read(self, source: str, split: str, labelled: bool = True) -> Pairs:
        return pairs_of(self.examples(source, split, labelled))


def _with_binary_label(example: Example) -> Example:
    if (label := _LABELS.get(str(example.label).casefold())) is None:
        remedy = "Write 1, true or yes for a paraphrase, else 0, false or no."
        raise UserError(f"{example.where}: the label is {example.label!r:.60}. {remedy}")
    return example._replace(label=label)


def targets_for(source: str, given: Sequence[str] | str | None) -> dict[str, str | None]:
    """Parse `data.targets`, a list or a string with commas. None means the usual targets of `source`."""
    if isinstance(given, str):
        given = [entry.strip() for entry in given.split(",") if entry.strip()]
    return target_files(usual_targets(source) if given is None else given)


def target_files(entries: Sequence[str]) -> dict[str, str | None]:
    """Map each target's name to its file, or to None if it is in the catalogue. A bare file is named by its stem.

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
    """Return the column of second sentences, which must differ from that of the first."""
    column = table.column(name, "Name the column of second sentences with --text2_column.")
    if column == table.text_column:
        raise UserError(f"{table.source}: both sentences would come from {column!r}. Name two different columns.")
    return column
