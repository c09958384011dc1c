"""A predictor applied to a file of any size."""

from collections import Counter
from typing import Any

from lightning_ood.paraphrase.predictor import Judgement, Predictor
from lightning_ood.tables import Row, Table
from lightning_ood.tables.output import annotate

_FIELDS = {"score": float, "prediction": int, "unfamiliarity": float, "branch": str, "truncated": bool, "reason": str}


def score_table(predictor: Predictor, table: Table, second: str, output: str | None, **options: Any) -> Counter[str]:
    """Write each row with its judgement. Count the `rows`, those `truncated`, and each branch and reason."""

    def answer(rows: list[Row]) -> list[Judgement]:
        pairs: list[Any] = [(row.text, None if row.fault else table.text_in(row, second)[0]) for row in rows]
        judged = zip(rows, predictor.predict(pairs, **options), strict=True)
        return [Judgement(reason="unreadable") if row.fault else each for row, each in judged]

    predictor.predict([], **options)  # Refuses the settings before anything is written.
    checked = (row._replace(fault=row.fault or table.text_in(row, second)[1]) for row in table)
    counts: Counter[str] = Counter()
    for each in annotate(table, checked, output, _FIELDS, answer):
        counts.update({"rows": 1, "truncated": each.truncated, each.reason or each.branch: 1})
    return counts
