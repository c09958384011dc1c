"""Files of labelled rows for a guard, and among them the sheet in which a person labels `discover`'s groups.

The sheet starts with a row for each group, its *head*, and then has a row for each text. A label in a head holds for
all the group's texts, unless a text's own row has another. `sheet_layout.py` finds the heads in an edited sheet.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_ood.corpus.examples import Example, checked_label, checked_text, note_joined_rows
from lightning_ood.errors import UserError
from lightning_ood.guard.discovery import Discovery
from lightning_ood.guard.sheet_layout import Group, groups_of
from lightning_ood.tables import ReadOptions, Row, Table, annotating
from lightning_ood.tables.apostrophes import as_typed
from lightning_ood.tables.faults import RowFaults, first_few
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
    cell = CONTROL.sub(" ", text[:_LONGEST])
    # Reading takes one apostrophe off, so a text that has its own gets another.
    return cell if as_typed(cell) == cell else f"'{cell}"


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
    faults = RowFaults()
    rows = list(table.filled_rows(faults))
    groups = groups_of(table, rows, column)
    if groups is None:
        labelled = [(row, row.values[column]) for row in rows]
    else:
        labelled = [pair for group in groups for pair in _with_labels(group, table, column, faults)]
        labelled.sort(key=lambda pair: pair[0].number)
        if not table.spreadsheet:  # It may have been a CSV file before.
            labelled = [(row._replace(text=row.text and as_typed(row.text)), label) for row, label in labelled]
    examples, unlabelled = [], []
    for row, label in labelled:
        where = table.where(row.number)
        if is_blank(label):
            unlabelled.append(where)
            continue
        text = faults.check(checked_text, row.text, where)
        examples.append(Example(where, text, faults.check(checked_label, table.meant(label), where)))
    note_joined_rows(table, examples, faults)
    faults.report()
    if not examples:
        raise UserError(
            f"{table.source}: no row has a label in the column {column!r}. Fill some in, and save the file."
        )
    if unlabelled and groups is None:
        message = "%d row(s) of %s have no label, and are left out: %s"
        log.warning(message, len(unlabelled), table.source, first_few(unlabelled))
    return examples


def _with_labels(group: Group, table: Table, column: str, faults: RowFaults) -> list[tuple[Row, Any]]:
    """Return the rows of a group's texts, each with its own label or else the group's."""
    shared = group.head.values[column] if group.head else None
    labels = [shared if is_blank(row.values[column]) else row.values[column] for row in group.members]
    if group.head and not is_blank(shared) and shared not in labels:
        cause = (
            "the group has a label, but the rows of its texts are missing, or all have other labels. They lie below "
            "the rows of the groups, and have to stay in the file. Put them back, or clear the group's label."
        )
        faults.add(table.where(group.head.number), cause)
    return list(zip(group.members, labels, strict=True))
