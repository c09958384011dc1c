"""Seeded samples, caps and held-out splits that keep the shares of the classes.

Only `Random.random` is used, since Python promises the same sequence from it in every version.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from random import Random
from statistics import median_low
from typing import TypeVar

from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.splits import Corpus, Pairs, Split
from lightning_ood.errors import UserError, unknown

T = TypeVar("T")
S = TypeVar("S", bound=Split)

_FEWEST = 2  # Texts in a held-out split.
_FREQUENT = 5  # A text is frequent if it has this many times the median number of copies.


def shuffled(items: Iterable[T], seed: int = 0) -> list[T]:
    """Return the items in a random order that is the same on every machine."""
    draw = Random(seed).random
    return sorted(items, key=lambda _: draw())


def in_fixed_order(examples: Iterable[Example]) -> list[Example]:
    """Sort the rows by a hash of their texts, so that their order in the user's file changes nothing."""
    return sorted(examples, key=lambda row: (row.key, row.class_name or "", row.text, row.group or ""))


def stratified_order(labels: Sequence[Hashable], seed: int, staggered: bool = False) -> list[int]:
    """Return the positions of `labels` in a random order that spreads each class evenly from start to end.

    The order starts with one member of each class. If `staggered`, each class starts at a random offset instead, so
    that members of rare classes are no likelier than others to come first.
    """
    draw = Random(seed).random
    classes = defaultdict(list)
    for lot, row in sorted((draw(), row) for row in range(len(labels))):
        classes[labels[row]].append((lot, row))
    places = []
    for members in classes.values():
        offset = draw() if staggered else 0
        places += [((turn + offset) / len(members), lot, row) for turn, (lot, row) in enumerate(members)]
    return [row for *_, row in sorted(places)]


def stratified_sample(split: S, size: int, seed: int = 0) -> S:
    """Return at most `size` rows in order, with every class if there is room. A sample contains all smaller ones."""
    if size >= len(split):
        return split
    return split.take(sorted(stratified_order(split.labels or [0] * len(split), seed)[:size]))


def cap(name: str, split: S, size: int | None, seed: int) -> tuple[S, list[str]]:
    """Return a sample of at most `size` rows, and a note for `departures` if any were left out."""
    if size is None or size >= len(split):
        return split, []
    unit, fewest = ("pairs", 2) if isinstance(split, Pairs) else ("texts", 1)
    if size < fewest:
        raise UserError(f"The cap on {name} is {size}. Give at least {fewest}, or null for no cap.")
    return stratified_sample(split, size, seed), [f"{name} capped at {size} of {len(split)} {unit}"]


def cap_splits(
    splits: Mapping[str, S], caps: Mapping[str, int | None], aliases: Mapping[str, Collection[str]], seed: int
) -> tuple[dict[str, S], list[str]]:
    """Apply `data.caps` to the splits, and return them with the notes for `departures`.

    A cap names a split, or an alias that stands for several. A split takes its own cap, or else its last alias's.
    """
    for name in caps:
        if name not in (known := {**splits, **aliases}):
            raise unknown("split in data.caps:", name, known)
    sizes = {name: caps[alias] for alias, names in aliases.items() if alias in caps for name in names} | dict(caps)
    kept, departures = {}, []
    for name, split in splits.items():
        kept[name], notes = cap(name, split, sizes.get(name), seed)
        departures += notes
    return kept, departures


def capped(corpus: Corpus, caps: Mapping[str, int | None], seed: int) -> Corpus:
    """Return `corpus` with `caps` applied and noted as departures. The name `ood` stands for every OOD set."""
    for name, size in caps.items():
        if size is not None and size < 1:
            raise UserError(f"data.caps.{name} is {size}. Give at least 1, or null for no cap.")
    splits, notes = cap_splits(corpus.splits, caps, {"calibration": [], "ood": corpus.ood}, seed)
    if lost := len(set(corpus.train.labels or []) - set(splits["train"].labels or [])):
        notes.append(f"the cap leaves {lost} of {len(corpus.classes)} classes without a training text")
    return replace(corpus.with_splits(splits), departures=corpus.departures + notes)


def held_out_sizes(distinct: int) -> dict[str, int]:
    """Return how many of `distinct` texts each split gets. Calibration has priority, as its size limits α.

    >>> [list(held_out_sizes(distinct).values()) for distinct in (30, 60, 400, 10_000)]
    [[7, 4, 4], [19, 9, 9], [100, 40, 60], [1500, 1000, 1500]]
    """
    sizes = {
        "calibration": min(max(0.15 * distinct, min(distinct / 4, 100), 19 if distinct >= 60 else 0), 5000),
        "validation": min(max(0.1 * distinct, min(0.15 * distinct, 30)), 2000),
        "test": min(0.15 * distinct, 5000),
    }
    return {name: max(int(size), _FEWEST) for name, size in sizes.items()}


def cut(examples: Sequence[Example], wanted: Collection[str], seed: int, source: str) -> dict[str, list[Example]]:
    """Divide the examples into `train` and the `wanted` splits, stratified by class and keeping their order.

    Copies of a text and rows of a group stay in one split, a held-out split keeps one copy, and every class keeps a
    training row. A frequent text always goes to training. Otherwise the guard might reject it every time.
    """
    keys = [example.key for example in examples]
    copies = Counter(keys)
    sizes, frequent = held_out_sizes(len(copies)), _FREQUENT * median_low(copies.values())
    left = Counter(example.class_name for example in examples)
    bundles = bundles_of(examples, keys)
    order = stratified_order([examples[bundle[0]].class_name for bundle in bundles], seed, staggered=True)
    queue = [bundles[position] for position in order]
    rows: dict[str, list[int]] = {}
    for name in (name for name in sizes if name in wanted):
        rows[name], skipped = [], []
        while queue and (room := sizes[name] - len(rows[name])) > 0:
            bundle = queue.pop()
            classes = Counter(examples[row].class_name for row in bundle)
            distinct = {keys[row]: row for row in reversed(bundle)}
            # A large group may overfill a split, but only one that would otherwise stay far too small.
            fits = len(distinct) <= 2 * room or (not rows[name] and len(distinct) <= 3 * room)
            fits &= all(copies[key] < frequent for key in distinct)
            if fits and all(left[label] > count for label, count in classes.items()):
                left.subtract(classes)
                rows[name] += distinct.values()
            else:
                skipped.append(bundle)
        queue += reversed(skipped)
        if len(rows[name]) < _FEWEST:
            raise _too_few(source, name, examples, len(copies))
    rows = {"train": [row for bundle in queue for row in bundle]} | rows
    return {name: [examples[row] for row in sorted(chosen)] for name, chosen in rows.items()}


def a_fifth(examples: Iterable[Example], seed: int) -> list[Example]:
    """Draw up to a fifth of the different texts, with all their copies and groups, whatever the order of the rows."""
    rows = in_fixed_order(examples)
    keys = [row.key for row in rows]
    drawn, room = [], len(set(keys)) // 5
    for bundle in shuffled(bundles_of(rows, keys), seed):
        if (size := len({keys[row] for row in bundle})) <= room:
            drawn += bundle
            room -= size
    return [rows[row] for row in sorted(drawn)]


def bundles_of(examples: Sequence[Example], keys: Sequence[Hashable]) -> list[list[int]]:
    """Return the sets of rows that must stay in one split: those linked by a text or a group, even via other rows."""
    parents = list(range(len(examples)))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    first: dict[Hashable, int] = {}
    for row, (example, key) in enumerate(zip(examples, keys, strict=True)):
        for link in (key, example.group or key):
            parents[root(row)] = root(first.setdefault(link, row))
    bundles = defaultdict(list)
    for row in range(len(examples)):
        bundles[root(row)].append(row)
    return list(bundles.values())


def _too_few(source: str, split: str, examples: Sequence[Example], distinct: int) -> UserError:
    classes = len({example.class_name for example in examples} - {None})
    groups = len({example.group for example in examples} - {None})
    has = f"{len(examples)} row(s) with {distinct} different text(s)"
    has += "".join(f", {count} {kind}" for count, kind in [(classes, "class(es)"), (groups, "group(s)")] if count)
    return UserError(
        f"{source}: too few texts to set {split} texts apart. There are {has}. Copies and groups stay in one split, "
        "and each class keeps a training row. Give more different texts: at least 60, with several in each class"
        + (", in more and smaller groups." if groups else ".")
    )
