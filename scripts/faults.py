"""Kills `fit` with SIGKILL at seeded random moments, and checks that each run continues as if nothing had happened.

    python -m scripts.faults [--kills 20] [--seed 0]

Half of the kills come at a random time. The others come within a random write of a checkpoint, the cache or a result,
when half of the file is there. It needs Linux, and takes a few minutes.
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser
from itertools import count, cycle
from pathlib import Path

import torch

from lightning_ood.cli import main as lightning
from tests import tiny

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["lightning_ood.cli.lightning", "tests.tiny"])
PLACES = ("run/checkpoints/.last", "cache/", "run/checkpoints/.best", "run/")
SETTINGS = [
    "--model.lr=3e-3",
    "--data.caps={train: 300, validation: 30, test: 40, ood: 20}",
    "--checkpoint_minutes=0.002",
    "--probe.size=60",
    "--report.enabled=false",
    "--trainer.max_epochs=3",
    "--trainer.accelerator=cpu",
    "--trainer.logger=false",
    "--trainer.log_every_n_steps=1",
]


def fit(folder: Path, place: str, number: int) -> None:
    """In a process of its own, which lists its writes, and dies in that one among those to `place`."""
    folder.mkdir(exist_ok=True)
    os.environ["LIGHTNING_OOD_CACHE"] = str(folder / "cache")
    log, fsync, seen = (folder / "log").open("a"), os.fsync, count()
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)

    def before_the_rename(descriptor: int) -> None:
        path = Path(f"/proc/self/fd/{descriptor}").resolve()
        with (folder / "writes").open("a") as writes:
            print(name := path.relative_to(folder), file=writes)
        if str(name).startswith(place) and next(seen) == number:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = before_the_rename
    own = [f"--model.backbone={folder.parent / 'model'}", f"--run_dir={folder / 'run'}", "--ckpt_path=last"]
    sys.exit(lightning(["fit", "--config=quickstart", *SETTINGS, *own]))


def attempt(folder: Path, seconds: float | None = None, place: str = "", number: int = -1) -> int | None:
    """The exit code."""
    process = PROCESSES.Process(target=fit, args=(folder, place, number))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode


def outcome(folder: Path) -> dict[str, object]:
    run = folder / "run"
    return {"results": tiny.results(run), "metrics": (run / "metrics.csv").read_text()} | {
        name: {key: each.tolist() for key, each in tiny.weights(run, name).items()} for name in ("last", "best")
    }


def check(root: Path, kills: int, draw: random.Random) -> int:
    """The number of runs that came out differently."""
    tiny.save_model(root / "model", "roberta", dropout=0.1, seed=0)
    for name in ("warm-up", "whole"):
        start = time.monotonic()
        if attempt(root / name):
            sys.exit((root / name / "log").read_text())
    seconds, expected = time.monotonic() - start, outcome(root / "whole")
    writes, places = (root / "whole/writes").read_text().splitlines(), cycle(PLACES)
    folders = (root / str(number) for number in count())
    failures = 0
    for kill in range(kills):
        place, code = next(places) if kill % 2 else "", 0
        while code == 0:  # The run may end before the moment that was drawn.
            folder = next(folders)
            if place:
                code = attempt(folder, None, place, draw.randrange(sum(name.startswith(place) for name in writes)))
                moment = f"writing {(folder / 'writes').read_text().splitlines()[-1].rsplit('.', 2)[0]}"
            else:
                code = attempt(folder, delay := draw.uniform(0, seconds))
                moment = f"after {delay:.1f} s"
        last = folder / "run/checkpoints/last.ckpt"
        step = torch.load(last, weights_only=True)["global_step"] if last.is_file() else 0
        ran = code == -signal.SIGKILL and attempt(folder) == 0
        wrong = [key for key, value in outcome(folder).items() if value != expected[key]] if ran else ["exit code"]
        print(
            f"{kill + 1:2}  killed {moment}, continued from step {step}: {'wrong ' + str(wrong) if wrong else 'same'}"
        )
        print((folder / "log").read_text()[-2000:] * bool(wrong), end="", flush=True)
        failures += bool(wrong)
    return failures


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        failed = check(Path(scratch).resolve(), options.kills, random.Random(options.seed))
    print(f"{options.kills - failed} of {options.kills} runs ended with the same weights, results and metrics.")
    sys.exit(bool(failed))
