"""Going back into SLURM's queue when it warns that a job's time is running out."""

import logging
import os
import signal
import subprocess

log = logging.getLogger(__name__)


def warning_signals() -> list[signal.Signals]:
    """Return the signal with which SLURM warns of the time limit, or none outside a job."""
    return [signal.SIGUSR1] if "SLURM_JOB_ID" in os.environ else []


def requeue() -> None:
    """Ask SLURM to requeue this job. All tasks keep running, since one that left early would make the others fail."""
    if os.environ.get("SLURM_PROCID", "0") == "0":
        # One job of an array has the array's own number, which would requeue them all.
        in_array = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
        job = "_".join(in_array) if all(in_array) else os.environ["SLURM_JOB_ID"]
        log.info("\nRequeueing job %s.", job)
        subprocess.run(["scontrol", "requeue", job], check=False)


def requeue_on_warning() -> None:
    """Requeue the job whenever the warning comes. It would otherwise kill a job that is loading or evaluating."""
    for number in warning_signals():
        signal.signal(number, lambda *_: requeue())
