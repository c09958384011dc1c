"""Steps that turn a file's rows into a split. They give the same rows on every machine and for every run's seed."""

import random
from collections import Counter
from collections.abc import Mapping

from lightning_ood.catalogue.layout import Cut, Row
from lightning_ood.catalogue.source import damaged


def shuffled(rows: list[Row]) -> list[Row]:
    # Python promises a stable sequence from `random()`, but not from `shuffle()`.
    generator = random.Random(0)
    return sorted(rows, key=lambda _: generator.random())


def between(start: int, stop: int | None = None) -> Cut:
    return lambda rows: rows[start:stop]


def percent(start: int, stop: int) -> Cut:
    return lambda rows: rows[len(rows) * start // 100 : len(rows) * stop // 100]


def per_class(start: int, stop: int | None = None) -> Cut:
    """Rows `start` to `stop` of each class."""

    def cut(rows: list[Row]) -> list[Row]:
        seen: Counter[str | None] = Counter()
        kept = []
        for row in rows:
            if start <= seen[row.label] and (stop is None or seen[row.label] < stop):
                kept.append(row)
            seen[row.label] += 1
        return kept

    return cut


def only(*labels: str) -> Cut:
    return lambda rows: [row for row in rows if row.label in labels]


def without(*labels: str) -> Cut:
    return lambda rows: [row for row in rows if row.label not in labels]


def renamed(labels: Mapping[str, str]) -> Cut:
    """Translate the file's labels, each of which must be in `labels`."""

    def translate(row: Row) -> Row:
        if row.label is None or row.label not in labels:
            raise damaged(row.place, f"the label {row.label!r} is none of {', '.join(labels)}")
        return row._replace(label=labels[row.label])

    return lambda rows: [translate(row) for row in rows]
