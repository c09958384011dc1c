"""One command of a sweep, and how things stand with it."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten

from lightning_ood.experiments.sweeps.suite import Experiment
from lightning_ood.runs.directory import Run

PROGRAM = (sys.executable, "-m", "lightning_ood")


@dataclass(eq=False)
class Job:
    """Its command can be given again at any time: it takes up what is there.

    Attributes:
        experiment: None for an ensemble.
        after: The jobs whose runs it reads.
        gpus: How many it asks for.
        obstacle: Why it cannot run, or cannot be taken for finished.
        checkpoint_is_reused: Whether another job takes its best checkpoint.
    """

    name: str
    run: Run
    log: Path
    arguments: list[str]
    experiment: Experiment | None = None
    seed: int | None = None
    after: list["Job"] = field(default_factory=list)
    gpus: int = 0
    obstacle: str = ""
    weights_source: Run | None = None
    checkpoint_is_reused: bool = False

    @property
    def finished(self) -> bool:
        return self.run.finished and not self.obstacle

    @property
    def due(self) -> bool:
        return not self.run.finished and not self.obstacle

    @property
    def command(self) -> list[str]:
        """If the run that it takes its weights from has failed, it trains by itself."""
        lent = (
            [f"--weights_from={self.weights_source.path}"]
            if self.weights_source and self.weights_source.finished
            else []
        )
        return [*PROGRAM, *self.arguments, *lent]

    @property
    def lacking(self) -> list[str]:
        """The members that an ensemble cannot do without."""
        return [] if self.experiment else [job.name for job in self.after if not job.finished]

    @property
    def checkpoints(self) -> list[Path]:
        """Those that it can drop once it has finished."""
        from lightning_ood.paraphrase.formulas import ROLES

        own = [self.run.checkpoint(name) for name in ("last", "best")[: 1 if self.checkpoint_is_reused else 2]]
        return own + [self.run.model(role).checkpoint("best") for role in ROLES]

    def drop_checkpoints(self) -> None:
        for path in self.checkpoints if self.finished else ():
            path.unlink(missing_ok=True)

    def prospect(self) -> tuple[str, str]:
        """What a sweep would do with it, and a remark."""
        if not self.due:
            return self.outcome()
        if not self.experiment:
            return "combine", f"{len(self.after)} runs"
        if self.weights_source:
            return "evaluate", f"with the weights of {self.weights_source.path}"
        return "continue" if self.run.started else "train", ""

    def outcome(self) -> tuple[str, str]:
        """Its state, and a remark."""
        if self.obstacle:
            return "refused", self.obstacle
        if self.run.finished:
            return "finished", ""
        if self.lacking:
            return "waiting", f"for {', '.join(self.lacking)}"
        if self.log.is_file() and (error := self._error()):
            return "failed", f"{error} (see {self.log})"
        if self.log.is_file() or self.run.started:
            return "unfinished", "running, or stopped"
        return "not started", ""

    def _error(self) -> str:
        """The latest attempt's message, or else the last line of its traceback. srun only says that a task failed."""
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - 100_000, 0))
            text = file.read().decode(errors="replace").rpartition(ATTEMPT)[2]
        own = re.findall(r"(?<!: )\berror: (.+)", text) or re.findall(r"\b(\w+(?:Error|Exception): .+)", text)
        return shorten(own[-1], 300) if own else ""


ATTEMPT = "=== Starting: "  # Begins each attempt in a log.


def jobs_of(experiments: Sequence[Experiment], root: Path) -> list[Job]:
    return [job for experiment in experiments for job in _jobs(experiment, root)]


def _jobs(experiment: Experiment, root: Path) -> Iterator[Job]:
    def job(folder: str, own: str, *arguments: str) -> Job:
        run, log = Run(root / folder / own), root / "logs" / f"{folder}-{own}.log"
        return Job(f"{folder}/{own}", run, log, [*arguments, f"--run_dir={run.path}"])

    fits = []
    for seed in experiment.seeds:
        arguments = [*experiment.arguments, f"--seed_everything={seed}", "--ckpt_path=last"]
        fits.append(job(experiment.name, f"seed-{seed}", "fit", *arguments))
        fits[-1].experiment, fits[-1].seed = experiment, seed
    yield from fits
    for size in experiment.ensembles:
        for start in range(0, len(fits) - size + 1, size):
            members = fits[start : start + size]
            seeds, paths = [str(each.seed) for each in members], [str(each.run.path.absolute()) for each in members]
            own = "-".join(["seeds", *seeds])
            ensemble = job(f"{experiment.name}+ensemble{size}", own, "evaluate", *paths, "--ensemble")
            ensemble.after = members
            yield ensemble


def status_table(rows: Sequence[tuple[Job, tuple[str, str]]]) -> str:
    """A line for each job with its state and remark, and a count of each state."""
    width = max(len(job.name) for job, _ in rows)
    lines = [f"{job.name:{width}}  {state:11}  {remark}".rstrip() for job, (state, remark) in rows]
    counts = Counter(state for _, (state, _) in rows)
    return "\n".join([*lines, "", ", ".join(f"{state}: {count}" for state, count in counts.items())])
