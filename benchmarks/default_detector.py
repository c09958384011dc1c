"""Does the default detector beat GNOME? Prints Markdown tables of the runs of `lightning sweep cpu`, and draws them.

The detectors of guards that are frozen or have no labels read pre-trained features alone, so they are fitted here on
those that the runs have stored. A missed aim gives exit code 1.
"""

from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from safetensors.torch import load_file

from lightning_ood.metrics import auroc, far95
from lightning_ood.report.drawing import COLOURS, PALE, rendered, style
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
CLOSE = [6, 7]  # The places of the close classes in SETS.
SEEDS = {"all-MiniLM-L6-v2": 3, "distilroberta-base": 1}
AIMS = {"all-MiniLM-L6-v2": 40, "distilroberta-base": 25}  # Percent less FAR95 than GNOME's.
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


def show(backbone: str, suite: Suite) -> bool:
    """Print a backbone's table, and tell whether every aim is reached."""
    far = {name: figures(suite, name, far95) for name in (*STORED, *REFITTED)}
    area = {name: figures(suite, name, auroc).mean(0) for name in far}
    print(f"\n| {backbone} | {' | '.join(SETS.values())} | Mean | Mean AUROC |\n{'|---' * (len(SETS) + 3)}|")
    for name, values in far.items():
        print(f"| `{name}` | {' | '.join(map(cell, [*values, values.mean(0), area[name]]))} |")
    draws = resampled(suite)
    gaps = draws["auto"] - draws["gnome"]
    print(f"| `auto` − `gnome`, 95% interval over texts | {' | '.join(map(interval, [*gaps.T, gaps.mean(1)]))} | |\n")

    ours, gnome, md, knn = (far[name].mean(1) for name in ("auto", "gnome", "md_ft", "knn_ft"))
    gain, gains = 100 * (1 - ours.mean() / gnome.mean()), -100 * gaps.mean(1) / draws["gnome"].mean(1)
    best, titles = np.minimum(md, knn), list(SETS.values())
    checks = {
        f"Mean FAR95 is {gain:.1f}% below GNOME's (over texts: {interval(gains)}).": gain >= AIMS[backbone],
        "Mean AUROC is above GNOME's.": area["auto"].mean() > area["gnome"].mean(),
        f"FAR95 less GNOME's is at most {(ours - gnome).max():.1f}.": (ours - gnome).max() <= 5,
        **{
            f"On {titles[at]} it has {ours[at]:.1f}, and the better of md_ft and knn_ft {best[at]:.1f}.": (
                ours[at] <= best[at]
            )
            for at in CLOSE
        },
    }
    for finding, holds in checks.items():
        print(f"- {finding}{'' if holds else ' (missed)'}")
    return all(checks.values())


def draw(suites: dict[str, Suite]) -> Figure:
    figure, names = Figure((8, 3.3)), [*(title.rstrip("†") for title in SETS.values()), "mean"]
    grid = figure.subplots(1, len(suites), sharey=True, squeeze=False)[0]
    for axes, (backbone, suite) in zip(grid, suites.items(), strict=True):
        gnome, ours = (figures(suite, name, far95) for name in ("gnome", "auto"))
        gnome, ours, seeds = [*gnome.mean(1), gnome.mean()], [*ours.mean(1), ours.mean()], ours.shape[1]
        axes.hlines(names, gnome, ours, color=PALE, linewidth=2)
        axes.plot(gnome, names, "s", color=COLOURS[1], markersize=7, fillstyle="none", label="GNOME")
        axes.plot(ours, names, "o", color=COLOURS[0], markersize=6, label="our default, auto")
        axes.axhline(len(SETS) - 0.5, color=PALE, linewidth=0.8)
        axes.set(title=f"{backbone}, {seeds} seed{'s' * (seeds > 1)}", xlim=(-4, 104), ylim=(len(SETS) + 0.5, -0.5))
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.supxlabel("OOD texts accepted when 95% of familiar ones are (FAR95, %): lower is better. Reduced runs.")
    return figure


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/cpu"))
    parser.add_argument("--picture", type=Path, help="a PNG file to write")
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
    reached = [show(backbone, suite) for backbone, suite in suites.items()]
    if options.picture:
        with style():
            options.picture.write_bytes(rendered(draw(suites), "png"))
    return int(not all(reached))


if __name__ == "__main__":
    raise SystemExit(main())
