"""A predictor applied to a file or a pipe of any size."""

import math
import stat
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from lightning_ood.chunks import chunks
from lightning_ood.paraphrase.judging import STREAM_PAIRS, Judge, Judgement, Measured
from lightning_ood.paraphrase.predictor import Predictor
from lightning_ood.progress import progress
from lightning_ood.tables import Row, Table, annotating
from lightning_ood.tables.output import reporting_faults

_FIELDS = {"score": float, "prediction": int, "unfamiliarity": float, "branch": str, "truncated": bool, "reason": str}
_FIELDS |= {"probability": float}


def score_table(predictor: Predictor, judge: Judge, table: Table, second: str, output: str | None) -> Counter[str]:
    """Write each row with its judgement. Count the `rows`, `paraphrases` and `truncated`, each branch and reason."""
    shown = output or not sys.stdout.isatty()  # A bar would break into the printed lines.

    def measured() -> Iterator[tuple[list[Row], Measured]]:
        checked = (row._replace(fault=row.fault or table.text_in(row, second)[1]) for row in table)
        with progress("Scoring" if shown else "", "rows") as bar:
            for rows in chunks(reporting_faults(checked, table.source)):
                pairs = [(row.text, None if row.fault else table.text_in(row, second)[0]) for row in rows]
                yield rows, predictor._measure(pairs, judge)
                bar.update(len(rows))

    is_file = table.stat is not None and stat.S_ISREG(table.stat.st_mode)
    counts: Counter[str] = Counter()
    with annotating(table, output, _FIELDS) as write:
        for rows, judged in judge.judge(measured(), math.inf if is_file else STREAM_PAIRS):
            judged = [
                Judgement(reason="unreadable") if row.fault else each for row, each in zip(rows, judged, strict=True)
            ]
            write(rows, list(map(asdict, judged)))
            for each in judged:
                counts.update({"rows": 1, "truncated": each.truncated, "paraphrases": each.prediction or 0})
                counts[str(each.reason or each.branch)] += 1
    return counts
