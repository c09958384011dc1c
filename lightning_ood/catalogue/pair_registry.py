"""The data sets of sentence pairs, by name."""

from collections.abc import Mapping, Sequence

from lightning_ood.catalogue import reading
from lightning_ood.catalogue.entries.pairs import PAWS, PIT, QQP, QUESTIONS, STATEMENTS, WMT17
from lightning_ood.catalogue.layout import Row
from lightning_ood.catalogue.locate import Need
from lightning_ood.catalogue.pairs import Pairs
from lightning_ood.catalogue.source import damaged
from lightning_ood.errors import UserError, unknown

PAIR_SETS = {each.name: each for each in (QQP, PAWS, PIT, WMT17, QUESTIONS, STATEMENTS)}
PUBLISHED = ("qqp", "paws", "pit", "wmt17")


def usual_targets(source: str) -> Sequence[str]:
    return PUBLISHED if source in PUBLISHED else ["statements"] * (source == "questions")


def whole(name: str) -> Need:
    return Need(PAIR_SETS[name], sorted({split for layout in PAIR_SETS[name].layouts for split in layout.parts}))


def load_pairs(wanted: Mapping[str, Sequence[str]]) -> tuple[dict[str, dict[str, Pairs]], list[str]]:
    """Those splits of each named data set, and how they depart from the paper's."""
    needs = []
    for name, splits in wanted.items():
        if name not in PAIR_SETS:
            raise UserError(f"{unknown('data set of pairs', name, PAIR_SETS)} A file of your own is NAME=FILE.")
        needs.append(Need(PAIR_SETS[name], splits))
        if not needs[-1].layouts:
            raise UserError(f"{name} has only test pairs. Name it as a target, and train on another data set.")
    rows, departures = reading.read_all(needs, "This run", "Name the targets without it, such as paws,pit.")
    return {name: {split: _pairs(found) for split, found in own.items()} for name, own in rows.items()}, departures


def _pairs(rows: list[Row]) -> Pairs:
    for row in rows:
        if row.label not in ("0", "1"):
            raise damaged(row.place, f"the label {row.label!r} is neither 0 nor 1")
    labels = [int(row.label == "1") for row in rows]
    return Pairs([row.text for row in rows], labels, seconds=[row.second for row in rows])
