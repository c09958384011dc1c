"""Ours and its peers take turns, each in a process of its own, so that a drifting machine slows all of them alike."""

import gc
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from lightning_ood.progress import progress

ROBERTA = "FacebookAI/roberta-base"

Work = Callable[[], Any]  # Gives its answer, or a `Timed` one.
Contender = Callable[[], Work]  # Loads and warms up, which is not timed.


@dataclass
class Timed:
    """From work that leaves a part of itself off the clock."""

    answer: Any
    seconds: float


@dataclass
class Outcome:
    seconds: list[float] = field(default_factory=list)
    answer: Any = None
    peak: float = 0  # MB


@dataclass
class Bench:
    """What each part of the benchmark is given.

    Attributes:
        folder: For models and large files.
        missed: The targets that were not reached.
    """

    device: torch.device
    rounds: int
    folder: Path
    missed: list[str] = field(default_factory=list)

    def race(self, title: str, contenders: Mapping[str, Contender], rounds: int | None = None) -> dict[str, Outcome]:
        outcomes, names, rounds = {name: Outcome() for name in contenders}, list(contenders), rounds or self.rounds
        with ExitStack() as stack, progress(title, "turns", rounds * len(names)) as bar:
            pools = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in names}
            for loading in [pools[name].submit(_prepare, contenders[name]) for name in names]:
                loading.result()
            for number in range(rounds):
                for name in names[:: -1 if number % 2 else 1]:
                    timed, outcomes[name].peak = pools[name].submit(_turn, self.device).result()
                    outcomes[name].seconds.append(timed.seconds)
                    outcomes[name].answer = timed.answer
                    bar.update()
        return outcomes

    def table(
        self, title: str, outcomes: Mapping[str, Outcome], targets: Mapping[str, float], work: float | None = None
    ) -> None:
        """The first is ours. `work` is the seconds that the needed arithmetic takes at the matrix-multiply rate."""
        columns = ["Seconds", "Ours is faster by", "Range", "Target", "Peak MB", *["Share of the rate"] * bool(work)]
        print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        ours = next(iter(outcomes.values()))
        for name, outcome in outcomes.items():
            ratios = [theirs / own for theirs, own in zip(outcome.seconds, ours.seconds, strict=True)]
            cells = [name, f"{median(outcome.seconds):.3g}"]
            cells += ["", ""] if outcome is ours else [f"{median(ratios):.2f}", f"{min(ratios):.2f}–{max(ratios):.2f}"]
            cells += [f"{targets[name]:g}" if name in targets else "", f"{outcome.peak:.0f}"]
            cells += [f"{work / median(outcome.seconds):.0%}"] if work else []
            print(f"| {' | '.join(cells)} |")
            if median(ratios) < targets.get(name, 0):
                self.missed.append(f"{title}, against {name}: {median(ratios):.3f}, not {targets[name]:g}")
        print(flush=True)

    def check(self, finding: str, holds: bool) -> None:
        print(f"- {finding}{'' if holds else ' (missed)'}", flush=True)
        self.missed += [] if holds else [finding]

    def rate(self, dtype: torch.dtype = torch.float32) -> float:
        """Operations a second in one large matrix product, at best."""
        rows = 2048 if self.device.type == "cpu" else 65536
        left, right = (torch.randn(size, 768, dtype=dtype, device=self.device) for size in (rows, 3072))
        product = left @ right.T
        seconds = [_timed(lambda: torch.mm(left, right.T, out=product), self.device).seconds for _ in range(30)]
        return 2 * product.numel() * 768 / min(seconds)


def operations(config: Any, lengths: list[int], first_token: bool) -> float:
    """Those of a forward pass without padding. For the `first_token` alone, no other needs the last feed-forward."""
    width = config.hidden_size
    attention = sum(8 * width**2 * length + 4 * width * length**2 for length in lengths)
    feed_forward = 4 * width * config.intermediate_size
    skipped = (sum(lengths) - len(lengths)) * first_token
    return config.num_hidden_layers * (attention + feed_forward * sum(lengths)) - feed_forward * skipped


def gap(first: Tensor, second: Tensor) -> float:
    return float((torch.as_tensor(first) - torch.as_tensor(second)).abs().max())


def one_at_a_time(answer: Callable[[str], Any], texts: list[str]) -> Work:
    def seconds(text: str) -> float:
        start = time.perf_counter()
        answer(text)
        return time.perf_counter() - start

    seconds(texts[0])
    return lambda: Timed(None, median(map(seconds, texts)))


def in_batches(rows: list[Any], size: int) -> Iterator[list[Any]]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _timed(work: Work, device: torch.device) -> Timed:
    start = now(device)
    answer = work()
    return answer if isinstance(answer, Timed) else Timed(answer, now(device) - start)


_work: list[Work] = []


def _prepare(contender: Contender) -> None:
    _work.append(contender())


def _turn(device: torch.device) -> tuple[Timed, float]:
    gc.collect()  # What the last turn left, such as an optimiser, is no part of this one's memory.
    time.sleep(0.3)  # The threads of the process before spin for a while after its turn.
    timed = _timed(_work[0], device)
    used = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
    return timed, (used or _resident_peak()) / 1e6


def _resident_peak() -> int:
    if not (status := Path("/proc/self/status")).exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # On Linux this would count the parent's peak too.
    return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
