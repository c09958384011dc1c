"""Recognises `discover`'s sheet after a person has deleted, renamed or moved its columns, or sorted its rows.

A group's most typical text occurs twice: in the group's own row, its *head*, and among the rows of its texts. Those two
rows are *twins*. They show that a file is a sheet, and which of its columns tell a head from a text's row.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_ood.corpus.examples import cell_text
from lightning_ood.errors import UserError
from lightning_ood.tables import Row, Table
from lightning_ood.tables.table import is_blank, same_name

_OWN_COLUMNS = ("group", "size", "keywords", "nearest_class", "other_examples")


class Group(NamedTuple):
    """A group's head, unless it was deleted, and the rows of its texts."""

    head: Row | None
    members: list[Row]


def groups_of(table: Table, rows: list[Row], label_column: str) -> list[Group] | None:
    """Return None for an ordinary file. Refuse a sheet that no longer shows which texts a label is for."""
    is_log = table.has_column("p_value")  # Or what `score` wrote. Either may well repeat its texts.
    needs_no_groups = len(_filled(rows, label_column)) == len(rows) and not table.has_column("size")
    if (is_log or needs_no_groups) and not _has_sheet_columns(table):
        return None
    columns = [column for column in table.columns if column not in (table.text_column, label_column)]
    columns.sort(key=lambda column: not (same_name(column, "group") or same_name(column, "size")))
    group_column = next((column for column in columns if _numbers_the_groups(table, rows, column)), None)
    if group_column:
        groups = _by_group(rows, group_column)
        marks = (column for column in columns if column != group_column and _marks_heads(groups, column))
        mark = next(marks, None)
        heads = _filled(rows, mark) if mark else _heads_at_the_top(rows, group_column)
        if numbers := {row.number for row in heads}:
            return [_split(table, own, numbers) for own in groups]
    if _has_labels_for_groups(table, rows, label_column, is_sheet=bool(group_column)):
        raise UserError(
            f"{table.source} looks like a sheet of groups, but no longer shows which texts a group's label is for. "
            "Put back the columns `group` and `size` as `discover` wrote them. Or give each text its own label, and "
            "delete the rows that have none."
        )
    return None


def _has_sheet_columns(table: Table) -> bool:
    return sum(map(table.has_column, _OWN_COLUMNS)) >= 3


def _size_column(table: Table, rows: list[Row]) -> str | None:
    return table.column("size") if table.has_column("size") and _all_numbers(rows, table.column("size")) else None


def _numbers_the_groups(table: Table, rows: list[Row], column: str) -> bool:
    """Return whether this is a sheet's column `group`, under whatever name."""
    if same_name(column, "group") and _has_sheet_columns(table):
        return True
    if not _all_numbers(rows, column):
        return False
    groups, size = _by_group(rows, column), _size_column(table, rows)
    if same_name(column, "group") and size and all(len(_filled(own, size)) <= 1 for own in groups):
        return True
    with_twins = sum(len(_twins(own)) == 2 for own in groups)
    if with_twins < 2 and not same_name(column, "group") and not size:
        return False  # One repeated text can be chance.
    return 2 * with_twins >= len(groups) and 2 * len(_filled(rows, column)) > len(rows)


def _marks_heads(groups: Sequence[list[Row]], column: str) -> bool:
    """Return whether the rows that have a cell in this column are the heads, and no head lacks one."""
    marked = [_filled(own, column) for own in groups]
    if not any(marked):
        return False
    for own, heads in zip(groups, marked, strict=True):
        twins = _twins(own)
        if same_name(column, "size"):
            fits = not twins or 0 < len(heads) < len(own)
        else:
            fits = len(heads) == len(_filled(twins, column)) == 1 if twins else len(heads) <= 1
        if not fits:
            return False
    return True


def _heads_at_the_top(rows: list[Row], group_column: str) -> list[Row]:
    """Return the heads if the rows are still in the order that `discover` gave them."""
    numbers = [_number(row.values[group_column]) or 0 for row in rows]
    count = next((at for at in range(1, len(rows)) if numbers[at] <= numbers[at - 1]), len(rows))
    heads, members = rows[:count], rows[count:]
    in_order = numbers[count:] == sorted(numbers[count:])
    return heads if in_order and _twins(rows) and not _twins(members) else []


def _split(table: Table, rows: list[Row], head_numbers: set[int]) -> Group:
    heads = [row for row in rows if row.number in head_numbers]
    if len(heads) > 1:
        raise UserError(
            f"{table.where(heads[1].number)}: {table.unit} {heads[0].number} has the same group number, and a size "
            "too. Only a group's own row has one. If these are two sheets, give them to `update` one at a time."
        )
    return Group(heads[0] if heads else None, [row for row in rows if row.number not in head_numbers])


def _has_labels_for_groups(table: Table, rows: list[Row], label_column: str, is_sheet: bool) -> bool:
    """Return whether reading the rows one by one would lose a label that may be meant for a whole group."""
    labelled, twins = _filled(rows, label_column), _twins(rows)
    labelled_twins, size = _filled(twins, label_column), _size_column(table, rows)
    if size and _has_sheet_columns(table) and _filled(labelled, size) and not twins:
        return True  # Only heads are left.
    if len(labelled) == len(rows) or not labelled_twins:
        return False
    if is_sheet or _has_sheet_columns(table) or (size and len(_filled(twins, size)) < len(twins)):
        return True
    # Without its other columns, a sheet still has no text three times, and has many of its labels on one twin alone.
    only_pairs = len(twins) == 2 * len({row.text for row in twins})
    on_one_twin = len(labelled_twins) - len(_twins(labelled_twins))
    return only_pairs and len(twins) > 2 and 4 * on_one_twin >= len(labelled)


def _twins(rows: Sequence[Row]) -> list[Row]:
    counts = Counter(row.text for row in rows)
    return [row for row in rows if row.text and counts[row.text] > 1]


def _filled(rows: Sequence[Row], column: str) -> list[Row]:
    return [row for row in rows if not is_blank(row.values[column])]


def _by_group(rows: Sequence[Row], column: str) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[_number(row.values[column]) or cell_text(row.values[column])].append(row)
    return list(groups.values())


def _all_numbers(rows: Sequence[Row], column: str) -> bool:
    filled = _filled(rows, column)
    return bool(filled) and all(_number(row.values[column]) is not None for row in filled)


def _number(cell: Any) -> int | None:
    """Return a cell's whole number, which pandas may have written as `3.0`."""
    found = re.fullmatch(r"(\d{1,9})(?:[.,]0+)?", str(cell).strip())
    return int(found[1]) if found else None
