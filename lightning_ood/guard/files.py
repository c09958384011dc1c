"""A guard applied to a file of any size."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from lightning_ood.guard.guard import Guard
from lightning_ood.guard.verdicts import Verdict
from lightning_ood.progress import progress
from lightning_ood.tables import Table, annotating, chunks
from lightning_ood.tables.annotation import reporting_faults
from lightning_ood.tables.table import no_texts


def score_table(guard: Guard, table: Table, output: str | None, alpha: float, neighbours: int) -> Counter[str]:
    """Write each row with its verdict, and count the accepted rows and each reason."""
    guard.predict([], alpha, neighbours=neighbours)  # Refuses the settings before anything is written.
    kinds = set(map(type, guard.classes or []))
    fields: dict[str, type] = {"prediction": kinds.pop() if len(kinds) == 1 else str}
    fields |= {"confidence": float, "ood_score": float, "p_value": float, "accepted": bool, "reason": str}
    fields |= {"truncated": bool} | ({"neighbours": list} if neighbours else {})
    outcomes: Counter[str] = Counter()
    shown = output or not sys.stdout.isatty()  # A bar would break into the printed lines.
    with annotating(table, output, fields) as write, progress("Scoring" if shown else "", "rows") as bar:
        for rows in chunks(reporting_faults(table, table.source)):
            scored = guard.predict([row.text for row in rows], alpha, neighbours=neighbours)
            verdicts = [
                Verdict(reason="unreadable") if row.fault else each for row, each in zip(rows, scored, strict=True)
            ]
            write(rows, [{name: values[name] for name in fields} for values in map(asdict, verdicts)])
            outcomes.update(verdict.reason or "accepted" for verdict in verdicts)
            bar.update(len(rows))
    return outcomes


def texts_of(table: Table) -> Iterator[str | None]:
    row = None
    for row in reporting_faults(table, table.source):
        yield row.text
    if row is None:
        raise no_texts(table.source)
