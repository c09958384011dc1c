"""The jobs of a sweep, each of which is one command, and their status."""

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
ATTEMPT = "=== Starting: "  # Begins each attempt in a log.


@dataclass(eq=False)
class Job:
    """One command of a sweep. It is safe to repeat, since it continues whatever its folder holds.

    Attributes:
        experiment: None for an ensemble.
        after: The jobs whose runs it reads.
        gpus: The number of GPUs that it asks for.
        obstacle: Why it cannot run, or why its folder does not count as its finished run.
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
    def pending(self) -> bool:
        return not self.run.finished and not self.obstacle

    @property
    def command(self) -> list[str]:
        """The command line. If the run whose weights it would reuse has failed, the job trains its own."""
        if self.weights_source and self.weights_source.finished:
            return [*PROGRAM, *self.arguments, f"--weights_from={self.weights_source.path}"]
        return [*PROGRAM, *self.arguments]

    @property
    def unfinished_members(self) -> list[str]:
        """The names of the members that an ensemble is still waiting for."""
        return [] if self.experiment else [job.name for job in self.after if not job.finished]

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoints that may be deleted once the job has finished."""
        from lightning_ood.paraphrase.formulas import ROLES

        own = [self.run.checkpoint(name) for name in (["last"] if self.checkpoint_is_reused else ["last", "best"])]
        return own + [self.run.model(role).checkpoint("best") for role in ROLES]

    def drop_checkpoints(self) -> None:
        for path in self.checkpoints if self.finished else ():
            path.unlink(missing_ok=True)

    def planned_action(self) -> tuple[str, str]:
        """Return what the sweep would do with this job, and a remark."""
        if not self.pending:
            return self.outcome()
        if not self.experiment:
            return "combine", f"{len(self.after)} runs"
        if self.weights_source:
            return "evaluate", f"with the weights of {self.weights_source.path}"
        return "continue" if self.run.started else "train", ""

    def outcome(self) -> tuple[str, str]:
        """Return the job's status, and a remark."""
        if self.obstacle:
            return "refused", self.obstacle
        if self.run.finished:
            return "finished", ""
        if self.unfinished_members:
            return "waiting", f"for {', '.join(self.unfinished_members)}"
        if self.log.is_file() and (error := self._error()):
            return "failed", f"{error} (see {self.log})"
        if self.log.is_file() or self.run.started:
            return "unfinished", "running, or stopped"
        return "not started", ""

    def _error(self) -> str:
        """Return the latest attempt's error from the log, since srun reports only that a task failed."""
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - 100_000, 0))
            text = file.read().decode(errors="replace").rpartition(ATTEMPT)[2]
        own = re.findall(r"(?<!: )\berror: (.+)", text) or re.findall(r"\b(\w+(?:Error|Exception): .+)", text)
        return shorten(own[-1], 300) if own else ""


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
    """Format a line for each job with its status and remark, and then a count of each status."""
    width = max(len(job.name) for job, _ in rows)
    lines = [f"{job.name:{width}}  {state:11}  {remark}".rstrip() for job, (state, remark) in rows]
    counts = Counter(state for _, (state, _) in rows)
    return "\n".join([*lines, "", ", ".join(f"{state}: {count}" for state, count in counts.items())])
