"""Files of labelled rows for a guard, and among them the sheet in which a person labels `discover`'s groups.

The sheet starts with a row for each group, and then has a row for each text. A label in a group's row holds for all its
texts, unless a text's own row has another. The rows can be sorted and filtered, since only a group's row has a `size`.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_ood.corpus.examples import Example, cell_text, checked_label, checked_text
from lightning_ood.errors import UserError
from lightning_ood.guard.discovery import Discovery
from lightning_ood.tables import ReadOptions, Row, Table, annotating
from lightning_ood.tables.delimited import inert
from lightning_ood.tables.table import Records, is_blank
from lightning_ood.tables.writer import CONTROL

_COLUMNS = ("group", "label", "size", "keywords", "nearest_class", "text", "other_examples")
_LONGEST = 10_000  # Characters of a text. A workbook's cell holds only three times as many.

log = logging.getLogger(__name__)


@contextmanager
def writing_sheet(output: str, log_table: Table) -> Iterator[Callable[[Discovery], None]]:
    """Check `output` at once, and yield the function that fills it."""
    sheet = Table("the groups", "row", _COLUMNS, _no_records(), ReadOptions(), stat=log_table.stat)
    with annotating(sheet, output, {}) as write:

        def fill(found: Discovery) -> None:
            for number, cells in enumerate(_sheet_rows(found), 1):
                write([Row(number, None, dict.fromkeys(_COLUMNS) | cells)], [{}])

        yield fill


def _no_records() -> Records:
    yield from ()


def _as_cell(text: str) -> str:
    return CONTROL.sub(" ", text[:_LONGEST])


def _sheet_rows(found: Discovery) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(found.groups, 1):
        first, *others = map(_as_cell, group.examples)
        nearest = None if group.nearest_class is None else str(group.nearest_class)
        described = {"size": group.size, "keywords": _as_cell(", ".join(group.keywords)), "nearest_class": nearest}
        yield {"group": number, **described, "text": first, "other_examples": " | ".join(others)}
    for number, members in enumerate(found.members, 1):
        yield from ({"group": number, "text": _as_cell(found.doubtful[at].text)} for at in members)


def labelled_rows(table: Table, label_column: str) -> list[Example]:
    """Read the rows that have a label, from an ordinary file or from a sheet of groups."""
    column = table.column(label_column, "Name the labels' column with --label_column.")
    rows = list(table.filled_rows())
    labels = [row.values[column] for row in rows]
    is_sheet = sum(map(table.has_column, ("group", "size", "keywords", "nearest_class", "other_examples"))) >= 3
    if is_sheet:
        rows, labels = _with_group_labels(table, rows, column)
    examples = [
        Example(where := table.where(row.number), checked_text(row.text, where), checked_label(label, where))
        for row, label in zip(rows, labels, strict=True)
        if not is_blank(label)
    ]
    if not examples:
        raise UserError(
            f"{table.source}: no row has a label in the column {column!r}. Fill some in, and save the file."
        )
    if (skipped := len(rows) - len(examples)) and not is_sheet:
        log.warning("%d row(s) of %s have no label, and are left out.", skipped, table.source)
    return examples


def _with_group_labels(table: Table, rows: list[Row], column: str) -> tuple[list[Row], list[Any]]:
    """Return the rows of texts, and for each its own label or else its group's."""
    group, size = (table.column(name, "A sheet of groups needs that column.") for name in ("group", "size"))
    heads: dict[str | None, Row] = {}
    for row in (row for row in rows if not is_blank(row.values[size])):
        if (earlier := heads.setdefault(cell_text(row.values[group]), row)) is not row:
            raise UserError(
                f"{table.where(row.number)}: {table.unit} {earlier.number} has the same group number. If these are two "
                "sheets, give them to `update` one at a time."
            )
    members = [row for row in rows if is_blank(row.values[size])]
    having_rows = {cell_text(row.values[group]) for row in members}
    for number, head in heads.items():
        if number not in having_rows and not is_blank(head.values[column]):
            raise UserError(
                f"{table.where(head.number)}: group {number} has a label, but the rows of its texts are missing. They "
                "lie below the rows of the groups, and have to stay in the file."
            )
    labels = []
    for row in members:
        head = heads.get(cell_text(row.values[group]), row)
        labels.append((head if is_blank(row.values[column]) else row).values[column])
    return [row if table.typed else _as_it_was(row) for row in members], labels


def _as_it_was(row: Row) -> Row:
    """Take off the apostrophe that kept a text in a CSV file from running as a formula."""
    return row._replace(text=row.text[1:]) if row.text and inert(row.text[1:]) == row.text else row
