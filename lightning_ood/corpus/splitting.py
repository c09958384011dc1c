"""Cutting held-out splits from a user's training rows."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from random import Random
from statistics import median_low

from lightning_ood.corpus.examples import Example
from lightning_ood.errors import UserError
from lightning_ood.texts import copy_key

_FEWEST = 2
_FREQUENT = 5  # Times as many copies as is usual.
Bundle = list[int]  # Rows that must stay in one split.


def held_out_sizes(distinct: int) -> dict[str, int]:
    """How many of `distinct` texts each split gets. Calibration comes first, since it limits how small α can be.

    >>> [list(held_out_sizes(distinct).values()) for distinct in (30, 60, 400, 10_000)]
    [[7, 4, 4], [19, 9, 9], [100, 40, 60], [1500, 1000, 1500]]
    """
    sizes = {
        "calibration": min(max(0.15 * distinct, min(distinct / 4, 100), 19 * (distinct >= 60)), 5000),
        "validation": min(max(0.1 * distinct, min(0.15 * distinct, 30)), 2000),
        "test": min(0.15 * distinct, 5000),
    }
    return {name: max(int(size), _FEWEST) for name, size in sizes.items()}


def cut(examples: Sequence[Example], wanted: Collection[str], seed: int, source: str) -> dict[str, list[Example]]:
    """`train` and each `wanted` split, stratified by class, with the rows in their order.

    Copies of a text and rows of a group stay in one split, a held-out split keeps one copy, and every class keeps a
    training row. A frequent text is trained on, or the guard might reject it each time that it comes.
    Only `Random.random` is used, since Python promises its sequence for all versions.
    """
    keys = [copy_key(example.text) for example in examples]
    sizes = held_out_sizes(len(set(keys)))
    left = Counter(example.class_name for example in examples)
    queue = _in_turns(_bundles(examples, keys), examples, Random(seed))
    copies = Counter(keys)
    frequent = _FREQUENT * median_low(copies.values())
    rows: dict[str, list[int]] = {}
    for name in (name for name in sizes if name in wanted):
        rows[name], passed = [], []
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
                passed.append(bundle)
        queue += reversed(passed)
        if len(rows[name]) < _FEWEST:
            raise _too_few(source, name, examples, len(set(keys)))
    rows = {"train": [row for bundle in queue for row in bundle]} | rows
    return {name: [examples[row] for row in sorted(chosen)] for name, chosen in rows.items()}


def _bundles(examples: Sequence[Example], keys: Sequence[int]) -> list[Bundle]:
    """Rows that are linked, directly or not, by their text or their group."""
    parents = list(range(len(examples)))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    first: dict[int | str, int] = {}
    for row, (example, key) in enumerate(zip(examples, keys, strict=True)):
        for link in (key, example.group or key):
            parents[root(row)] = root(first.setdefault(link, row))
    bundles: dict[int, Bundle] = defaultdict(list)
    for row in range(len(examples)):
        bundles[root(row)].append(row)
    return list(bundles.values())


def _in_turns(bundles: list[Bundle], examples: Sequence[Example], random: Random) -> list[Bundle]:
    """A random order in which every stretch has the classes in their shares, and no bundle is likelier to be in it."""
    classes: dict[str | None, list[Bundle]] = defaultdict(list)
    for bundle in sorted(bundles, key=lambda _: random.random()):
        classes[examples[bundle[0]].class_name].append(bundle)
    places: list[tuple[float, Bundle]] = []
    for members in classes.values():
        offset = random.random()
        places += [((turn + offset) / len(members), bundle) for turn, bundle in enumerate(members)]
    return [bundle for _, bundle in sorted(places)]


def _too_few(source: str, split: str, examples: Sequence[Example], distinct: int) -> UserError:
    classes = len({example.class_name for example in examples} - {None})
    groups = len({example.group for example in examples} - {None})
    has = f"{len(examples)} row(s) with {distinct} different text(s)"
    has += f", {classes} class(es)" * bool(classes) + f", {groups} group(s)" * bool(groups)
    return UserError(
        f"{source}: too few texts to set {split} texts apart. There are {has}. Copies and groups stay in one split, "
        "and each class keeps a training row. Give more different texts: at least 60, with several in each class"
        + (", in more and smaller groups." if groups else ".")
    )
