"""Tables with two columns of texts. The first is the table's `text_column`."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_ood.errors import UserError
from lightning_ood.tables.table import Table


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
