"""Measures what the default guard learns from its traffic, and prints Markdown tables.

Half of each task's test file stands for the traffic, and the figures are from the other half. The halves take turns.
"""

import json
import logging
import os
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import Any

import numpy as np

from benchmarks.open_set.printing import print_table
from benchmarks.open_set.remembering import Remembering
from lightning_ood import Guard
from lightning_ood.catalogue.entries.open_set import BANKING77
from lightning_ood.catalogue.open_set import OPEN_SET, OpenSetTask
from lightning_ood.corpus.examples import Example
from lightning_ood.encoders import Encoder
from lightning_ood.encoders.sentence import SentenceEncoder
from lightning_ood.errors import UserError
from lightning_ood.guard.outcomes import Outcomes, outcomes_of
from lightning_ood.guard.precision import DEFAULT_CONFIDENCE, choose_threshold
from lightning_ood.metrics import far95, oscr
from lightning_ood.texts import copy_key

OUTSIDE = "out of scope"
DRAWS, RESAMPLES, GOAL = 5, 200, 0.9
Figures = dict[str, float]


def columns(rows: Sequence[Example]) -> tuple[list[str], list[Any]]:
    return [row.text for row in rows], [row.label for row in rows]


def default_guard(rows: Sequence[Example]) -> Guard:
    guard = Guard.fit(*columns(rows), out_of_scope_label=OUTSIDE, device="cpu")
    guard._scorer.encoders["pre"] = Remembering(guard._scorer.encoders["pre"])
    return guard


def halves(rows: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """By a hash of the text, so that copies stay together."""
    return tuple([row for row in rows if copy_key(f"half {row.text}") % 2 == side] for side in (0, 1))


def as_outside(rows: Sequence[Example], classes: Collection[Any]) -> list[Example]:
    return [row if row.label in classes else row._replace(label=OUTSIDE) for row in rows]


def outcomes(guard: Guard, rows: Sequence[Example]) -> Outcomes:
    return outcomes_of(guard._state, rows, ())


def detection(guard: Guard, test: Sequence[Example], name: str) -> Figures:
    found = outcomes(guard, test)
    inside, outside = found.take(~found.outside), found.scores[found.outside]
    figures = {"FAR95": far95(inside.scores, outside), "OSCR": oscr(inside.scores, outside, inside.right)}
    figures["False alarms"] = float((inside.p_values <= 0.05).mean())
    return {f"{key}, {name}": value for key, value in figures.items()}


def one_draw(guard: Guard, traffic: list[Example], test: list[Example], draw: Random) -> Figures:
    figures, outside = detection(guard, test, "0"), [row for row in traffic if row.label == OUTSIDE]
    figures["Out-of-scope texts in the traffic"] = len(outside) / 100  # All figures are later turned into percentages.
    for count in (20, 100):
        taught = guard.update(*columns(draw.sample(outside, min(count, len(outside)))))
        figures |= detection(taught, test, str(count))
    wrong = np.flatnonzero(~outcomes(guard, traffic).handled_rightly(0.05)).tolist()
    corrections = [traffic[row] for row in draw.sample(wrong, min(10, len(wrong)))]
    corrected = guard.update(*columns(corrections)) if corrections else guard
    before, after = (outcomes(each, test).handled_rightly(0.05) for each in (guard, corrected))
    figures["Corrections that hold"] = outcomes(corrected, corrections).handled_rightly(0.05).mean() if wrong else 1.0
    return figures | {"Broken": (before & ~after).mean(), "Mended": (after & ~before).mean()}


def new_classes(
    guard: Guard, train: list[Example], inside: list[Example], hidden: list[Example], frozen: Encoder
) -> Figures:
    """Add five traffic rows of one hidden class. Its other texts then have to be accepted with its label."""
    (traffic, test), found = halves(hidden), defaultdict(list)
    for label, count in Counter(row.label for row in traffic).most_common(DRAWS):
        examples, own = [row for row in traffic if row.label == label][:5], [row for row in test if row.label == label]
        if count >= 5 and own and label not in ("NO_NODES_DETECTED", "oos"):
            fresh = Guard.fit(*columns(train + examples), backbone=frozen)
            for name, each in [("update", guard.update(*columns(examples))), ("fresh fit", fresh)]:
                found[f"New class, {name}"] += outcomes(each, own).handled_rightly(0.05).tolist()
                found[f"Old classes, {name}"] += outcomes(each, inside).handled_rightly(0.05).tolist()
    return {name: fmean(values) for name, values in found.items()}


def tuning(guard: Guard, rows: list[Example]) -> Figures:
    """Tune on a random half, and measure on the other. A refusal promises nothing, and so breaks no promise."""
    found, draw, results = outcomes(guard, rows), np.random.default_rng(0), defaultdict(list)
    found = found.take(~found.known)
    for _ in range(RESAMPLES):
        traffic, test = map(found.take, np.array_split(draw.permutation(len(found.rows)), 2))
        for name, confidence in [("proven", DEFAULT_CONFIDENCE), ("plain", None)]:
            results[f"Tuned, {name}"].append(0)
            with suppress(UserError):
                accepted = test.p_values > choose_threshold(traffic, guard._calibration, GOAL, confidence).alpha
                results[f"Tuned, {name}"][-1] = 1
                results[f"Reached, {name}"].append(accepted.any() and test.right[accepted].mean() >= GOAL)
                results[f"Coverage, {name}"].append(accepted.mean())
    return {name: fmean(values) for name, values in results.items()}


def measure_task(name: str, frozen: Encoder) -> Figures:
    train, inside, hidden = OPEN_SET[name].load()
    guard = default_guard(train)
    rows = as_outside(inside + hidden, guard.classes)
    first, second = halves(rows)
    draws = [
        one_draw(guard, *pair, Random(seed)) for seed in range(DRAWS) for pair in [(first, second), (second, first)]
    ]
    figures = {key: fmean(each[key] for each in draws) for key in draws[0]}
    figures |= new_classes(guard, train, halves(inside)[1], hidden, frozen) | tuning(guard, rows)
    return {key: 100 * value for key, value in figures.items()}


def report_tasks(names: Sequence[str], folder: Path) -> None:
    frozen, figures = Remembering(SentenceEncoder("fast")), {}
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (path := folder / f"{name}.json").is_file():
            path.write_text(json.dumps(measure_task(name, frozen)))
        figures[name] = json.loads(path.read_bytes())
    keys = list(dict.fromkeys(key for own in figures.values() for key in own))
    for title, own in [("Mean", names), ("Mean, held-out tasks", [name for name in names if OPEN_SET[name].held_out])]:
        values = {key: [figures[name][key] for name in own if key in figures[name]] for key in keys}
        figures[title] = {key: fmean(found) for key, found in values.items() if found}
    for start in range(0, len(keys), 7):
        part = keys[start : start + 7]
        print_table("", ["Task", *part], ([name, *(own.get(key, "") for key in part)] for name, own in figures.items()))


def report_discovery() -> None:
    """A third of BANKING77's classes are hidden. The accuracy is that of the label, on texts of all 77 classes."""
    task = OpenSetTask("discovery", BANKING77, known=51, shots=40)
    traffic, test = halves(OpenSetTask("all", BANKING77).load().test)
    guard, rows = default_guard(task.load().train), []

    def accuracy(taught: Sequence[Example]) -> float:
        verdicts = (guard.update(*columns(taught)) if taught else guard).predict(columns(test)[0])
        return 100 * fmean(each.prediction == row.label for each, row in zip(verdicts, test, strict=True))

    for count in (0, 20, 100):
        rows.append(
            [
                f"{count} random rows",
                count,
                "",
                fmean(accuracy(Random(seed).sample(traffic, count)) for seed in range(DRAWS)),
            ]
        )
    groups = [[traffic[row] for row in group.rows] for group in guard.discover(columns(traffic)[0])[:20]]
    majorities = [Counter(row.label for row in own).most_common(1)[0] for own in groups]
    taught = [row._replace(label=label) for own, (label, _) in zip(groups, majorities, strict=True) for row in own]
    rows.append(
        ["the 20 largest groups", len(taught), 100 * sum(n for _, n in majorities) / len(taught), accuracy(taught)]
    )
    print_table("Discovering classes", ["Labelled", "Rows learnt", "Purity", "Accuracy"], rows)


def report_speed() -> None:
    train, test, _ = OpenSetTask("speed", BANKING77, known=77).load()
    Guard.fit(*columns(train[:100]), freeze_encoder=True, device="cpu")  # Imports are in neither time.
    fits, updates = [], []
    for turn in range(3):
        with tempfile.TemporaryDirectory() as os.environ["LIGHTNING_OOD_CACHE"]:
            start = time.perf_counter()
            guard = Guard.fit(*columns(train), freeze_encoder=True, device="cpu")
            fits.append(time.perf_counter() - start)
        wrong = [test[row] for row in np.flatnonzero(~outcomes(guard, test[:400]).right)][10 * turn :][:10]
        start = time.perf_counter()
        guard.update(*columns(wrong))
        updates.append(time.perf_counter() - start)
    row = [len(train), f"{median(fits):.2f}", f"{median(updates):.2f}", f"{median(updates) / median(fits):.3f}"]
    print_table("Seconds, as the median of three", ["Rows", "Frozen fit", "Update with ten", "Ratio"], [row])


def main() -> None:
    english = [name for name, task in OPEN_SET.items() if task.english]
    parser = ArgumentParser(prog="python -m benchmarks.open_set.learning", description=__doc__)
    parser.add_argument("part", choices=["tasks", "discovery", "speed"])
    parser.add_argument("--tasks", nargs="+", choices=OPEN_SET, default=english)
    parser.add_argument(
        "--output", type=Path, default=Path("runs/open_set/learning"), help="resumes from there; empty it to rerun"
    )
    options = parser.parse_args()
    logging.getLogger("lightning_ood").setLevel(logging.ERROR)
    if options.part == "tasks":
        report_tasks(options.tasks, options.output)
    else:
        (report_discovery if options.part == "discovery" else report_speed)()


if __name__ == "__main__":
    main()
