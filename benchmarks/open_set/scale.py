"""The time and memory of the default guard on large data. Prints a Markdown table.

The texts are made up, and a table of random word vectors with MiniLM's width stands in for the encoder. So the figures
cover everything but the encoder, whose time is linear in the texts and whose memory is constant.
"""

import logging
import os
import resource
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.open_set.printing import print_table
from lightning_ood import Guard
from lightning_ood.encoders import Encoder
from lightning_ood.encoders.sentence import SentenceEncoder

SIZES = ["50000x100", "50000x10000", "200000x10000"]
WORDS = ["".join(row) for row in np.random.default_rng(0).choice(list("abcdefghiklmnoprstuw"), (20_000, 6))]


class WordVectors(Encoder):
    views = SentenceEncoder.views

    def __init__(self) -> None:
        self.rows = {word: row for row, word in enumerate(WORDS)}
        self.table = np.random.default_rng(0).standard_normal((len(WORDS), 768), np.float32)

    def encode(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        sums = np.stack([self.table[[self.rows[word] for word in text.split()]].sum(0) for text in texts])
        return dict(zip(self.views, np.hsplit(sums, 2), strict=True))

    def save(self, folder: Path) -> None:
        """Its table is drawn anew."""

    @classmethod
    def load(cls, folder: Path, **settings: Any) -> "WordVectors":
        return cls()


def made_up(rows: int, classes: int, seed: int) -> tuple[list[str], list[int]]:
    """A text has five of its class's seven words, and three random ones."""
    topics, draw = np.random.default_rng(1).integers(len(WORDS), size=(classes, 7)), np.random.default_rng(seed)
    labels = draw.permutation(rows) % classes
    words = np.hstack([draw.permuted(topics[labels], axis=1)[:, :5], draw.integers(len(WORDS), size=(rows, 3))])
    return [" ".join(WORDS[word] for word in row) for row in words], labels.tolist()


def peak_gigabytes() -> str:
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f}"  # Linux counts in KiB.


def fitting(rows: int, classes: int) -> list[Any]:
    logging.disable(logging.WARNING)
    (texts, labels), (test, truth) = made_up(rows, classes, 2), made_up(max(2000, classes), classes, 3)
    start = time.process_time()
    guard = Guard.fit(texts, labels, backbone=WordVectors(), device="cpu")
    seconds, verdicts = time.process_time() - start, guard.predict(test[:2000])
    accuracy = 100 * fmean(each.prediction == label for each, label in zip(verdicts, truth, strict=False))
    return [f"fit, {classes:,} classes", f"{rows:,}", round(seconds), peak_gigabytes(), f"accuracy {accuracy:.1f}"]


def discovering(rows: int) -> list[Any]:
    """Half of the log's 200 classes are new to the guard."""
    (texts, labels), (log, truth) = made_up(2000, 100, 2), made_up(rows, 200, 3)
    guard = Guard.fit(texts, labels, backbone=WordVectors(), device="cpu")
    start = time.process_time()
    groups = guard.discover(log)[:100]
    seconds, found = time.process_time() - start, {truth[group.rows[0]] for group in groups} - set(labels)
    return ["discover", f"{rows:,}", round(seconds), peak_gigabytes(), f"{len(found)} of 100 new classes found"]


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.open_set.scale", description=__doc__)
    parser.add_argument("--fit", nargs="*", default=SIZES, metavar="ROWSxCLASSES")
    parser.add_argument("--discover", nargs="*", type=int, default=[25_000, 100_000], metavar="ROWS")
    options = parser.parse_args()
    jobs = [(fitting, *map(int, size.split("x"))) for size in options.fit]
    jobs += [(discovering, rows) for rows in options.discover]
    with (
        tempfile.TemporaryDirectory() as os.environ["LIGHTNING_OOD_CACHE"],
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        rows = (pool.submit(*job).result() for job in jobs)
        print_table("Each in a process of its own", ["Work", "Rows", "CPU seconds", "Peak GB", "Result"], rows)


if __name__ == "__main__":
    main()
