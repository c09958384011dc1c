"""Compares the default guard with its peers on the open-set tasks, and prints Markdown tables.

Answers are kept in the output folder, so a stopped comparison goes on where it was. Delete a method's folder there to
run it again. Times are CPU seconds, so set OMP_NUM_THREADS=1 to keep waiting threads out of them.
"""

import json
import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from sklearn.metrics import matthews_corrcoef

from benchmarks.open_set import methods
from benchmarks.open_set.printing import print_table
from lightning_ood.catalogue.open_set import OPEN_SET
from lightning_ood.encoders.source import NAMED_ENCODERS
from lightning_ood.metrics import auroc, far95, oscr

HINT3 = ("sofmattress", "curekart")
Figures = dict[str, float]


def write_task(name: str, folder: Path) -> Path:
    train, test, outside = OPEN_SET[name].load()
    task = {"texts": [row.text for row in train], "labels": [row.label for row in train]}
    task |= {"test": [row.text for row in test], "truth": [row.label for row in test]}
    (path := folder / f"{name}.json").write_text(json.dumps(task | {"outside": [row.text for row in outside]}))
    return path


def measure(task: Mapping[str, Any], result: Mapping[str, Any]) -> Figures:
    labels, scores, p_values = map(np.array, zip(*result["answers"], strict=True))
    scores, size = np.array([np.finfo(float).max if each is None else each for each in scores]), len(task["truth"])
    inside, outside, right = scores[:size], scores[size:], labels[:size] == task["truth"]
    shares = {"Accuracy": right.mean(), "AUROC": auroc(inside, outside), "FAR95": far95(inside, outside)}
    shares["OSCR"] = oscr(inside, outside, right)
    # HINT3's protocol: out of scope is one more class, and of nine thresholds the best on the test set counts.
    truth = np.array([*task["truth"], *[""] * len(outside)])
    decided = [np.where(scores <= np.quantile(scores, tenth / 10), labels, "").astype(str) for tenth in range(1, 10)]
    shares["HINT3 accuracy"] = max((each == truth).mean() for each in decided)
    shares["HINT3 MCC"] = max(matthews_corrcoef(truth, each) for each in decided)
    if p_values[0] is not None:
        shares["False alarms"] = fmean((each or 0) <= 0.05 for each in p_values[:size])
    return {name: 100 * float(value) for name, value in shares.items()} | {"Seconds": result["seconds"]}


def report(figures: Mapping[str, Mapping[str, Figures]], tasks: Sequence[str]) -> None:
    english = [name for name in tasks if OPEN_SET[name].english]
    columns = ["Accuracy", "AUROC", "FAR95", "OSCR", "Seconds"]
    for title, names in {"English": english, "held-out English": [n for n in english if OPEN_SET[n].held_out]}.items():
        if names:
            means = (
                [method, *(fmean(own[n][key] for n in names) for key in columns)] for method, own in figures.items()
            )
            print_table(f"Means of the {len(names)} {title} tasks", ["Method", *columns], means)
    for key, names in {"OSCR": tasks, "False alarms": tasks, "HINT3 accuracy": HINT3, "HINT3 MCC": HINT3}.items():
        having = [method for method, own in figures.items() if key in own[tasks[0]]]
        rows = [[name, *(figures[method][name][key] for method in having)] for name in names if name in tasks]
        if having and rows:
            print_table(key, ["Task", *having], rows)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.open_set", description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=methods.METHODS, default=["default", "frozen", "regression"])
    parser.add_argument("--tasks", nargs="+", choices=OPEN_SET, default=list(OPEN_SET))
    parser.add_argument("--encoder", choices=NAMED_ENCODERS, default="fast", help="for the English tasks")
    parser.add_argument("--python", nargs=2, action="append", default=[], metavar=("METHOD", "PATH"), help="its own")
    parser.add_argument("--output", type=Path, default=Path("runs/open_set"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    files = {name: write_task(name, options.output) for name in options.tasks}
    encoders = {name: options.encoder if OPEN_SET[name].english else "multilingual" for name in files}
    figures = {}
    for method in options.methods:
        (folder := options.output / method).mkdir(exist_ok=True)
        outputs = {name: folder / f"{name}.{encoders[name]}.json" for name in files}
        for encoder in dict.fromkeys(encoders.values()):
            due = [name for name in files if encoders[name] == encoder and not outputs[name].is_file()]
            line = [dict(options.python).get(method, sys.executable), methods.__file__, method, NAMED_ENCODERS[encoder]]
            with tempfile.TemporaryDirectory() as cache:  # Nothing that an earlier method encoded is reused.
                if due:
                    paths = [path for name in due for path in (files[name], outputs[name])]
                    subprocess.run([*line, *paths], check=True, env=os.environ | {"LIGHTNING_OOD_CACHE": cache})
        read = {name: [json.loads(path.read_bytes()) for path in (files[name], outputs[name])] for name in files}
        figures[method] = {name: measure(*found) for name, found in read.items()}
    report(figures, options.tasks)


main()
