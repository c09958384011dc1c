"""Seeded samples that keep the shares of the classes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from random import Random
from typing import TypeVar

from lightning_ood.corpus.splits import ID_SPLITS, Corpus, Split
from lightning_ood.errors import UserError, unknown

S = TypeVar("S", bound=Split)


def stratified_sample(split: S, size: int, seed: int = 0) -> S:
    """At most `size` rows, in their order. Every class is present if there is room, and smaller samples nest.

    Only `Random.random` is used, since Python promises its sequence for all versions.
    """
    if size >= len(split):
        return split
    draw = Random(seed).random
    lots = [draw() for _ in split.texts]
    classes: dict[int, list[int]] = defaultdict(list)
    for row in sorted(range(len(split)), key=lots.__getitem__):
        classes[split.labels[row] if split.labels else 0].append(row)
    turns = sorted((turn / len(rows), lots[row], row) for rows in classes.values() for turn, row in enumerate(rows))
    return split.take(sorted(row for *_, row in turns[:size]))


def capped(corpus: Corpus, caps: Mapping[str, int | None], seed: int) -> Corpus:
    """`corpus` with its splits cut to `caps`, each cut noted as a departure. `ood` stands for every OOD set."""
    for name, cap in caps.items():
        if name not in (known := [*ID_SPLITS, "ood", *corpus.ood]):
            raise unknown("split in data.caps:", name, known)
        if cap is not None and cap < 1:
            raise UserError(f"data.caps.{name} is {cap}. Give at least 1, or null for no cap.")
    splits, departures = corpus.splits, list(corpus.departures)
    for name, split in corpus.splits.items():
        cap = caps.get(name, caps.get("ood") if name in corpus.ood else None)
        if cap is not None and cap < len(split):
            splits[name] = stratified_sample(split, cap, seed)
            departures.append(f"{name} capped at {cap} of {len(split)} texts")
    if lost := len(set(corpus.train.labels or []) - set(splits["train"].labels or [])):
        departures.append(f"the cap leaves {lost} of {len(corpus.classes)} classes without a training text")
    ood = {name: splits.pop(name) for name in corpus.ood}
    return replace(corpus, ood=ood, departures=departures, **splits)  # type: ignore[arg-type]
