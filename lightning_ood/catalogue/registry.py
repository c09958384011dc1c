"""The benchmarks: which data set is in distribution, and which splits stand against it."""

from lightning_ood.catalogue.entries.cross_task import MULTI30K, NEWSGROUPS, RTE, SNLI, TREC, WMT16
from lightning_ood.catalogue.entries.intents import CLINC, QUICKSTART, ROSTD
from lightning_ood.catalogue.entries.news import AGNEWS, NEWS_CATEGORY
from lightning_ood.catalogue.entries.sentiment import IMDB, SST2
from lightning_ood.catalogue.entries.toxicity import JIGSAW, TWITTER
from lightning_ood.catalogue.layout import DataSet
from lightning_ood.catalogue.listed import Listed
from lightning_ood.catalogue.reduced import REDUCED
from lightning_ood.errors import unknown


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
