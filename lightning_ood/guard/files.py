"""A guard applied to a file of any size."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial

from lightning_ood.corpus.examples import Example, cell_text, checked_text, read_examples
from lightning_ood.corpus.out_of_scope import out_of_scope_labels
from lightning_ood.errors import UserError
from lightning_ood.guard.guard import Guard
from lightning_ood.guard.verdicts import Verdict
from lightning_ood.tables import Row, Table
from lightning_ood.tables.faults import RowFaults
from lightning_ood.tables.output import annotate, reporting_faults
from lightning_ood.tables.table import no_texts


def score_table(
    guard: Guard, table: Table, output: str | None, alpha: float, neighbours: int, top_k: int
) -> Counter[str]:
    """Write each row with its verdict, and count the `rows`, the accepted ones, each reason, and odd texts."""
    predict = partial(guard.predict, alpha=alpha, neighbours=neighbours, top_k=top_k)
    predict([])  # Refuses the settings before anything is written.
    kinds = set(map(type, guard.classes or []))
    fields: dict[str, type] = {"prediction": kinds.pop() if len(kinds) == 1 else str}
    fields |= {"confidence": float, "ood_score": float, "p_value": float, "accepted": bool, "reason": str}
    fields |= (
        {"truncated": bool} | ({"neighbours": list} if neighbours else {}) | ({"candidates": list} if top_k else {})
    )

    counts: Counter[str] = Counter()

    def answer(rows: list[Row]) -> list[Verdict]:
        counts["text with a line break"] += sum("\n" in (row.text or "") for row in rows)  # A stray quote joins rows.
        verdicts = predict([row.text for row in rows])
        return [Verdict(reason="unreadable") if row.fault else each for row, each in zip(rows, verdicts, strict=True)]

    for verdict in annotate(table, table, output, fields, answer):
        counts.update({"rows": 1, verdict.reason or "accepted": 1, "truncated": verdict.truncated})
    return counts


def read_calibration(table: Table, label_column: str, out_of_scope: Collection[str]) -> list[Example]:
    """Read texts that need no labels. Refuse them if a column that is not read as labels marks some as out of scope."""
    if label_column != "label" or table.has_column("label"):
        return read_examples(table, table.column(label_column), needs_labels=False)
    faults = RowFaults()
    rows = [(table.where(row.number), row) for row in table.filled_rows(faults)]
    examples = [Example(where, faults.check(checked_text, row.text, where)) for where, row in rows]
    faults.report()
    for column in (column for column in table.columns if column != table.text_column):
        cells = {cell_text(row.values.get(column)) for _, row in rows}
        if found := cells.intersection(out_of_scope_labels(cells, out_of_scope or None)):
            raise UserError(
                f"{table.source}: the column {column!r} marks rows as {found.pop()!r}, and those must not calibrate. "
                "Name it with --label_column, or delete it if it holds no labels."
            )
    return examples


def texts_of(table: Table) -> Iterator[str | None]:
    row = None
    for row in reporting_faults(table, table.source):
        yield row.text
    if row is None:
        raise no_texts(table.source)
