"""Prints Markdown tables of the runs of `lightning sweep cpu`.

The detectors of guards that are frozen or have no labels read pre-trained features alone, so they are fitted here on
those that the runs have stored.
"""

from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.torch import load_file

from lightning_ood.metrics import auroc, far95
from lightning_ood.runs.directory import Run, find_runs
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.specs import resolve

SETS = {
    ("cpu_sst2", "imdb"): "SST-2 / IMDB",
    ("cpu_sst2", "wmt16"): "SST-2 / WMT16",
    ("cpu_jigsaw", "tweets"): "Jigsaw / tweets†",
    ("cpu_clinc", "clinc_ood"): "CLINC",
    ("cpu_rostd", "rostd_ood"): "ROSTD",
    ("cpu_news", "news_category_ood"): "News Category",
    ("cpu_clinc_half", "hidden"): "half of CLINC",
    ("cpu_20ng", "hidden"): "20 Newsgroups†",
}
SEEDS = {"all-MiniLM-L6-v2": 3, "distilroberta-base": 1}
SUITS_GNOME = {"distilroberta-base"}  # GNOME reads the first token, for which MiniLM was not trained.
STORED = ("length", "msp", "md_pre", "md_ft", "knn_ft", "gnome", "auto")
REFITTED = {"five_views": True, "two_views": True, "compass+frozen": True, "compass+unlabelled": False}  # With labels?
RESAMPLES = 1000

Scores = dict[str, dict[str, NDArray]]  # split, detector
Suite = dict[str, list[Scores]]  # benchmark, seed
Rows = dict[tuple[str, str], NDArray]  # benchmark and split


def scores_of(run: Run) -> Scores:
    splits = ["test", *run.read_results()["ood"]]
    tables = {split: run.read_scores(split) for split in splits}
    scores = {split: {name: np.array(table[name]) for name in STORED} for split, table in tables.items()}
    for name, labelled in REFITTED.items():
        detector_set = DetectorSet(resolve([name]))
        features = {
            split: {view: load_file(run.features(split, view))["values"] for view in detector_set.views(split)}
            for split in ("train", "validation", *splits)
        }
        detector_set.fit(
            features["train"], run.read_split("train").labels if labelled else None, features["validation"]
        )
        for split in splits:
            scores[split][name] = detector_set.score(features[split])[name].numpy()
    return scores


def figures(suite: Suite, detector: str, metric: Callable, rows: Rows | None = None) -> NDArray:
    """Percentages, with a row for each OOD set and a column for each seed."""

    def side(scores: Scores, benchmark: str, split: str) -> NDArray:
        return scores[split][detector][rows[benchmark, split] if rows else slice(None)]

    return 100 * np.array(
        [[metric(side(each, name, "test"), side(each, name, ood)) for each in suite[name]] for name, ood in SETS]
    )


def resampled(suite: Suite) -> dict[str, NDArray]:
    """FAR95 on each OOD set, for each resample of the texts. Seeds and detectors share a resample."""
    random, found = np.random.default_rng(0), defaultdict(list)
    sizes = {(name, split): len(each["auto"]) for name, runs in suite.items() for split, each in runs[0].items()}
    for _ in range(RESAMPLES):
        rows = {key: random.integers(size, size=size) for key, size in sorted(sizes.items())}
        for detector in ("gnome", "auto"):
            found[detector].append(figures(suite, detector, far95, rows).mean(1))
    return {detector: np.array(values) for detector, values in found.items()}


def cell(by_seed: NDArray) -> str:
    spread = by_seed.std(ddof=1) if len(by_seed) > 1 else 0
    return f"{by_seed.mean():.1f}" + f" ± {spread:.1f}" * bool(spread > 1e-9)


def interval(values: NDArray) -> str:
    return "{:.1f} to {:.1f}".format(*np.quantile(values, [0.025, 0.975]))


def show(backbone: str, suite: Suite) -> None:
    with_gnome = backbone in SUITS_GNOME
    print(f"\n| {backbone} | {' | '.join(SETS.values())} | Mean | Mean AUROC |\n{'|---' * (len(SETS) + 3)}|")
    for name in (*STORED, *REFITTED):
        if with_gnome or name != "gnome":
            far, area = figures(suite, name, far95), figures(suite, name, auroc)
            print(f"| `{name}` | {' | '.join(map(cell, [*far, far.mean(0), area.mean(0)]))} |")
    if with_gnome:
        draws = resampled(suite)
        gaps = draws["auto"] - draws["gnome"]
        intervals = " | ".join(map(interval, [*gaps.T, gaps.mean(1)]))
        print(f"| `auto` − `gnome`, 95% interval over texts | {intervals} | |")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/cpu"))
    options = parser.parse_args()
    runs: dict[tuple[str, str], dict[int, Run]] = defaultdict(dict)
    for run in find_runs([options.folder]):
        if run.finished and (results := run.read_results())["detectors"].get("auto") == resolve(["compass"])["compass"]:
            group = runs[results["backbone"].rpartition("/")[2], results["benchmark"]]
            if (other := group.setdefault(results["seed"], run)) != run:
                parser.error(f"{other.path} and {run.path} have one backbone, benchmark and seed. Move one away.")
    wanted = {backbone: {name: runs[backbone, name] for name, _ in SETS} for backbone in SEEDS}
    if any(sorted(group) != list(range(SEEDS[backbone])) for backbone in SEEDS for group in wanted[backbone].values()):
        parser.error(
            f"{options.folder} lacks runs with today's default. Make them in a new folder: lightning sweep cpu"
        )
    suites = {
        backbone: {name: [scores_of(group[seed]) for seed in sorted(group)] for name, group in groups.items()}
        for backbone, groups in wanted.items()
    }
    for backbone, suite in suites.items():
        show(backbone, suite)


if __name__ == "__main__":
    main()
