"""Every public benchmark and data set of sentence pairs, by name."""

from collections.abc import Mapping, Sequence

from lightning_ood.catalogue import reading
from lightning_ood.catalogue.entries.cross_task import MULTI30K, NEWSGROUPS, RTE, SNLI, TREC, WMT16
from lightning_ood.catalogue.entries.intents import CLINC, QUICKSTART, ROSTD
from lightning_ood.catalogue.entries.news import AGNEWS, NEWS_CATEGORY
from lightning_ood.catalogue.entries.pairs import PAWS, PIT, QQP, QUESTIONS, STATEMENTS, WMT17
from lightning_ood.catalogue.entries.sentiment import IMDB, SST2
from lightning_ood.catalogue.entries.toxicity import JIGSAW, TWITTER
from lightning_ood.catalogue.layout import DataSet, Row
from lightning_ood.catalogue.listed import Listed
from lightning_ood.catalogue.locate import Need
from lightning_ood.catalogue.reduced import REDUCED
from lightning_ood.catalogue.source import damaged
from lightning_ood.corpus.splits import Pairs
from lightning_ood.errors import UserError, unknown


def _tests(*data_sets: DataSet) -> dict[str, tuple[DataSet, str]]:
    """Other data sets' test splits as OOD sets."""
    return {data_set.name: (data_set, "test") for data_set in data_sets}


def _with_own_ood(data_set: DataSet) -> Listed:
    return Listed(data_set.name, data_set, {f"{data_set.name}_ood": (data_set, "ood")})


_OTHER_TASKS = (TREC, MULTI30K, WMT16, RTE, SNLI)

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Listed("sst2", SST2, _tests(IMDB)),
        Listed("imdb", IMDB, _tests(SST2)),
        Listed("twitter", TWITTER, _tests(JIGSAW), metric="macro_f1"),
        Listed("jigsaw", JIGSAW, _tests(TWITTER), metric="macro_f1"),
        _with_own_ood(AGNEWS),
        _with_own_ood(NEWS_CATEGORY),
        _with_own_ood(ROSTD),
        _with_own_ood(CLINC),
        Listed("cross_task_sst2", SST2, _tests(NEWSGROUPS, *_OTHER_TASKS)),
        Listed("cross_task_20ng", NEWSGROUPS, _tests(SST2, *_OTHER_TASKS)),
        Listed(
            "quickstart",
            QUICKSTART,
            {name: (QUICKSTART, name) for name in ("new_intents", "other_style")},
            splits=("train", "validation", "calibration", "test"),
            published=False,
        ),
    )
}
ALL_BENCHMARKS: dict[str, Listed] = {**BENCHMARKS, **REDUCED}


def get_benchmark(name: str) -> Listed:
    """The benchmark of that name. Nothing is read or fetched until its `load` is called."""
    if name not in ALL_BENCHMARKS:
        raise unknown("benchmark", name, ALL_BENCHMARKS)
    return ALL_BENCHMARKS[name]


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
