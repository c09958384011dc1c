"""Every method on the CPU suite and the English open-set tasks, as Markdown: python -m benchmarks.leaderboard

Each task gets one fine-tuned MiniLM, whose stored features all detectors share. What has finished is not repeated.
"""

import time
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from subprocess import run as run_process

import numpy as np
import torch
from torch import Tensor

from benchmarks.open_set.printing import print_table
from lightning_ood.catalogue import Benchmark, Corpus, Split
from lightning_ood.catalogue.open_set import OPEN_SET
from lightning_ood.catalogue.reduced import REDUCED
from lightning_ood.corpus.examples import split_of
from lightning_ood.corpus.sampling import cut
from lightning_ood.data.text import epochs_for
from lightning_ood.detectors.base import Head
from lightning_ood.encoders.cache import read_features
from lightning_ood.experiments.extension import extend
from lightning_ood.experiments.sweeps.jobs import PROGRAM
from lightning_ood.metrics.bootstrap import resampled
from lightning_ood.runs.directory import Run
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.specs import views_of
from lightning_ood.scoring.views import Features, View

SUITE = [name for name in REDUCED if not name.endswith("_dev")]
TASKS = [name for name, task in OPEN_SET.items() if task.english]
STYLE = ("cpu_sst2", "cpu_jigsaw")
# All but the ablations of GNOME and the parts of `compass`.
METHODS = [
    *("msp", "scaling", "energy", "d2u", "max_logit", "entropy", "gen", "kl_matching"),
    *("vim", "react", "scale", "fdbd", "nnguide"),
    *("md_pre", "md_ft", "mahalanobis++", "knn_pre", "knn_ft", "lof", "flats", "adb", "length", "gnome", "auto"),
]
COSTLY = ["mc_dropout+passes5", "ppl", "likelihood_ratio", "likelihood_ratio+per_token"]


class OpenSet(Benchmark):
    """An open-set task, with a validation split cut from its training rows."""

    def __init__(self, task: str) -> None:
        self.name = task

    def load(self) -> Corpus:
        rows = OPEN_SET[self.name].load()
        classes = sorted({str(row.label) for row in rows.train})
        parts = cut(rows.train, ["validation"], 0, self.name) | {"test": rows.test}
        outside = Split([row.text for row in rows.out_of_scope])
        return Corpus(classes=classes, ood={"hidden": outside}, **{k: split_of(v, classes) for k, v in parts.items()})


def fitted(folder: Path, task: str, *options: str) -> Run:
    data = [f"--data.benchmark={task}"]
    if task in TASKS:
        data = [f"--data.benchmark={{class_path: benchmarks.leaderboard.OpenSet, init_args: {{task: {task}}}}}"]
    if not Run(folder).finished:
        quiet = ["--trainer.logger=false", "--report.enabled=false", f"--run_dir={folder}", "--ckpt_path=last"]
        run_process([*PROGRAM, "fit", "--config=small", *data, *quiet, *options], check=True, stdout=2)
    return Run(folder)


def scored(root: Path, task: str, is_costly: bool) -> Run:
    options = [f"--ood.detectors={','.join(METHODS)}"]
    if task in TASKS:  # Two epochs on so few rows would leave the head untrained.
        options.append(f"--trainer.max_epochs={epochs_for(len(OpenSet(task).load().train), 16)}")
    run, language_model = fitted(root / task, task, *options), None
    if is_costly:
        small = ["--model.backbone=distilbert/distilgpt2", "--model.max_length=128", "--data.caps.train=1000"]
        detectors = f"--ood.detectors={','.join(COSTLY[1:])}"
        language_model = fitted(root / f"{task}+gpt2", task, "--config=gpt2", *small, detectors)
    extend(run, METHODS + COSTLY * is_costly, {}, language_model, "cpu")
    return run


def figures(runs: Sequence[Run], names: Sequence[str]) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each detector's mean AUROC and FAR95 over the runs' OOD sets, and that mean in each resample."""
    exact, draws = {name: [] for name in names}, {name: [] for name in names}
    for run in runs:
        for ood, metrics in run.read_results()["ood"].items():
            sides = (
                {name: torch.tensor(run.read_scores(split)[name], dtype=torch.float64) for name in names}
                for split in ("test", ood)
            )
            for name, values in resampled(*sides).items():
                exact[name].append([metrics[name]["auroc"], metrics[name]["far95"]])
                draws[name].append(values[:, :2])
    return {name: (100 * torch.tensor(exact[name]).mean(0), 100 * torch.stack(draws[name]).mean(0)) for name in names}


def with_interval(value: Tensor, draws: Tensor, sign: str = "") -> str:
    low, high = np.percentile(draws, [2.5, 97.5])
    return f"{value:{sign}.1f} ({low:{sign}.1f} to {high:{sign}.1f})".replace("-", "−")


class StandIns:
    """Random values of the right size, which take as long as the real ones."""

    def __init__(self, classes: int, width: int) -> None:
        self.classes, self.width = classes, width

    def head(self) -> Head:
        return Head(torch.randn(self.classes, self.width), torch.zeros(self.classes))

    def background(self, views: Sequence[View]) -> Features:
        return {view: torch.randn(2000, self.width) for view in views}


def cost(run: Run, name: str) -> list[str]:
    """Return the passes of a model for each text, the CPU seconds to fit, and the microseconds to score a row."""
    results = run.read_results()
    detectors = DetectorSet({name: results["detectors"][name]})
    train, validation, test = (
        {view: read_features(run.features(split, view)).clone() for view in detectors.views(split)}
        for split in ("train", "validation", "test")
    )
    labels, times = run.read_split("train").labels, []
    for _ in range(3):
        start = time.process_time()
        detectors.fit(train, labels, validation, supplies=StandIns(len(results["classes"]), width=384))
        middle = time.process_time()
        detectors.score(test)
        times.append((middle - start, (time.process_time() - middle) / results["sizes"]["test"]))
    fitting, scoring = map(median, zip(*times, strict=True))
    sources = {view.source for view in views_of(results["detectors"][name])}
    return [str(5 if "mc" in sources else len(sources)), f"{fitting:.2f}", f"{1e6 * scoring:.0f}"]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--run_dir", type=Path, default=Path("runs/leaderboard"))
    about = "the tasks that also get a language model and passes with dropout (default: all)"
    parser.add_argument("--costly", nargs="*", default=SUITE + TASKS, choices=SUITE + TASKS, metavar="TASK", help=about)
    options = parser.parse_args()
    runs = {task: scored(options.run_dir, task, task in options.costly) for task in SUITE + TASKS}
    kinds = {"New style": STYLE, "New classes": [task for task in SUITE if task not in STYLE], "Open-set tasks": TASKS}
    columns = {title: figures([runs[task] for task in tasks], METHODS) for title, tasks in kinds.items()}
    costs = ["Passes", "Fit (s)", "Score (µs)"]
    for tasks, names, by_kind in [(runs, METHODS, columns), (options.costly, ["msp", "auto", *COSTLY], {})]:
        if not tasks:
            continue
        found, rows = figures([runs[task] for task in tasks], names), []
        timed = runs["cpu_clinc" if "cpu_clinc" in tasks else next(iter(tasks))]
        for name in sorted(names, key=lambda name: -found[name][0][0]):
            (mean, draws), (base, base_draws) = found[name], found["msp"]
            cells = [with_interval(mean[at], draws[:, at]) for at in (0, 1)]
            gain = "" if name == "msp" else with_interval(mean[0] - base[0], draws[:, 0] - base_draws[:, 0], "+")
            rows.append(
                [f"`{name}`", *cells, gain, *(float(each[name][0][0]) for each in by_kind.values()), *cost(timed, name)]
            )
        header = ["Detector", "AUROC", "FAR95", "AUROC above `msp`", *by_kind, *costs]
        print_table(f"Means over {', '.join(tasks)}. The costs are those on {timed.path.name}.", header, rows)


if __name__ == "__main__":
    main()
