"""A predictor applied to a file of any size."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from lightning_ood.paraphrase.predictor import Judgement, Predictor
from lightning_ood.progress import progress
from lightning_ood.tables import Row, Table, annotating, chunks
from lightning_ood.tables.annotation import reporting_faults

_FIELDS = {"score": float, "prediction": int, "unfamiliarity": float, "branch": str, "truncated": bool, "reason": str}


def score_table(predictor: Predictor, table: Table, second: str, output: str | None, **options: Any) -> Counter[str]:
    """Write each row with its judgement. Count the `rows`, those `truncated`, and each branch and reason."""

    def checked() -> Iterator[Row]:
        return (replace(row, fault=row.fault or table.text_in(row, second)[1]) for row in table)

    counts: Counter[str] = Counter()
    predictor.predict([], **options)  # Refuses the settings before anything is written.
    shown = output or not sys.stdout.isatty()  # A bar would break into the printed lines.
    with annotating(table, output, _FIELDS) as write, progress("Scoring" if shown else "", "rows") as bar:
        for rows in chunks(reporting_faults(checked(), table.source)):
            pairs: list[Any] = [(row.text, None if row.fault else table.text_in(row, second)[0]) for row in rows]
            judged = zip(rows, predictor.predict(pairs, **options), strict=True)
            judgements = [Judgement(reason="unreadable") if row.fault else each for row, each in judged]
            write(rows, list(map(asdict, judgements)))
            counts.update(str(each.reason or each.branch) for each in judgements)
            counts.update(rows=len(rows), truncated=sum(each.truncated for each in judgements))
            bar.update(len(rows))
    return counts
