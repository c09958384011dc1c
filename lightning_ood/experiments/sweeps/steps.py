"""What a sweep does and prints, once its jobs are planned. The slow imports wait until they are needed."""

import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_ood.errors import UserError
from lightning_ood.experiments.sweeps.cluster import Request, submissions, submit
from lightning_ood.experiments.sweeps.jobs import Job, status_table


def print_plan(jobs: Sequence[Job], root: Path, settings: Mapping[str, Any], drop_checkpoints: bool) -> None:
    from lightning_ood.experiments.sweeps.planning import disk_bytes, downloads

    print(status_table([(job, job.planned_action()) for job in jobs]))
    pending = {job: settings[job.experiment.name] for job in jobs if job.pending and job.experiment}
    if files := {url: size for each in pending.values() for url, size in downloads(each).items()}:
        print(f"Data to download: {sum(files.values()):.0f} MB. --prepare fetches it, with the models.")
    sizes = {job: disk_bytes(each) for job, each in pending.items()}
    checkpoints = [size for job, (size, _) in sizes.items() if not job.weights_source]
    rest = sum(size for _, size in sizes.values())
    lean, full = rest + max(checkpoints, default=0), rest + sum(checkpoints)
    free = shutil.disk_usage(next(path for path in (root.absolute(), *root.absolute().parents) if path.exists())).free
    print(f"Disk space: about {_size(full)}, or {_size(lean)} with --drop_checkpoints. {_size(free)} are free.")
    if (lean if drop_checkpoints else full) > free:
        print("That is not enough. Choose another --run_dir, or fewer runs.")


def run(jobs: Sequence[Job], root: Path, at_once: int | None, drop_checkpoints: bool) -> int:
    from lightning_ood.experiments.sweeps.local import run_here

    finished, refused = sum(job.finished for job in jobs), [job for job in jobs if job.obstacle]
    print(f"{len(jobs)} jobs in {root}, of which {finished} have finished already.", flush=True)
    for job in refused:
        print(f"Leaving out {job.name}: {job.obstacle}", flush=True)
    try:
        (root / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {root}: {error.strerror}. Choose another --run_dir.") from error
    for job in jobs if drop_checkpoints else ():
        job.drop_checkpoints()
    run_here(jobs, at_once, drop_checkpoints)
    return conclude(jobs, root, drop_checkpoints)


def submit_to_slurm(
    jobs: Sequence[Job], root: Path, request: Request, closing: Sequence[str], drop_checkpoints: bool, dry: bool
) -> None:
    steps = submissions(jobs, root, request, closing, drop_checkpoints)
    if dry:
        for number, step in enumerate(steps):
            print(f"\n# {step.about}\n{shlex.join(step.command([f'STEP{number}'] if number else []))}")
        return
    for step, job_id in zip(steps, submit(steps, root), strict=True):
        print(f"Submitted {job_id}: {step.about}")
    print(f"Each run's output goes to {root / 'logs'}, the status table to report.log there, and the report to {root}.")


def conclude(jobs: Sequence[Job], root: Path, drop_checkpoints: bool) -> int:
    """Print the status table and write the report. Returns the exit code."""
    print(f"\n{status_table([(job, job.outcome()) for job in jobs])}", flush=True)
    for job in jobs if drop_checkpoints else ():
        job.checkpoint_is_reused &= any(job in other.after and not other.finished for other in jobs)
        job.drop_checkpoints()
    if any(job.finished for job in jobs):
        from lightning_ood.experiments.reporting import write_report

        left_out = [f"{job.name} is left out: {job.outcome()[0]}." for job in jobs if not job.finished]
        write_report([job.run for job in jobs if job.finished], root / "report.html", None, left_out, overwrite=True)
        print(f"The report: {root / 'report.html'}")
    return int(not all(job.finished for job in jobs))


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.0f} MB"
