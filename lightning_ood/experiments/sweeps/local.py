"""Running a sweep's jobs on this machine, each in a process of its own."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lightning_ood.experiments.sweeps.jobs import ATTEMPT, Job

_SECONDS_TO_SAVE = 120

log = logging.getLogger(__name__)


@dataclass
class _Running:
    job: Job
    process: "subprocess.Popen[bytes]"
    gpus: list[str]
    since: float


def visible_gpus() -> list[str]:
    """Return the GPUs' names as `CUDA_VISIBLE_DEVICES` takes them."""
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")[:count]] if named else [str(index) for index in range(count)]


def run_here(jobs: Sequence[Job], at_once: int | None, drop_checkpoints: bool) -> None:
    """Run each pending job after the jobs whose runs it reads. Each GPU serves one job at a time."""
    gpus, waiting = visible_gpus(), [job for job in jobs if job.pending]
    at_once, total, ended = at_once or max(len(gpus), 1), len(waiting), 0
    running: list[_Running] = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        while True:
            for job in [job for job in waiting if not job.unfinished_members]:
                free = [gpu for gpu in gpus if not any(gpu in each.gpus for each in running)]
                wanted = min(job.gpus, len(gpus))  # With too few, `fit` says so itself.
                busy = {*job.after} & {*waiting, *(each.job for each in running)}
                if len(running) < at_once and wanted <= len(free) and not busy:
                    waiting.remove(job)
                    running.append(_start(job, free[:wanted], at_once))
            if not running:
                return
            while all(each.process.poll() is None for each in running):
                time.sleep(0.2)
            for each in [each for each in running if each.process.poll() is not None]:
                running.remove(each)
                ended += 1
                _report(each, f"[{ended}/{total}]")
                if drop_checkpoints:
                    each.job.drop_checkpoints()
    finally:
        _stop(running)
        signal.signal(signal.SIGTERM, previous)


def _start(job: Job, gpus: list[str], at_once: int) -> _Running:
    threads = str(max(torch.get_num_threads() // at_once, 1))
    # The job name keeps Lightning from mistaking the process for a task of a SLURM allocation around the sweep.
    own = {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "SLURM_JOB_NAME": "interactive", "PYTHONUNBUFFERED": "1"}
    environment = ({"OMP_NUM_THREADS": threads} if at_once > 1 else {}) | dict(os.environ) | own
    where = f" on GPU {','.join(gpus)}" if gpus else ""
    log.info("Starting %s%s, with its output in %s", job.name, where, job.log)
    job.log.parent.mkdir(parents=True, exist_ok=True)
    with job.log.open("a", encoding="utf-8") as output:
        print(f"\n{ATTEMPT}{shlex.join(job.command)}", file=output, flush=True)
        process = subprocess.Popen(job.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
    return _Running(job, process, gpus, time.monotonic())


def _report(ended: _Running, count: str) -> None:
    minutes = (time.monotonic() - ended.since) / 60
    outcome = "finished" if ended.job.finished else f"failed with exit code {ended.process.returncode}"
    log.info("%s %s %s after %.1f min", count, ended.job.name, outcome, minutes)


def _stop(running: Sequence[_Running]) -> None:
    for each in running:
        log.info("Stopping %s. The same command continues it.", each.job.name)
        each.process.terminate()
    for each in running:
        try:
            each.process.wait(_SECONDS_TO_SAVE)
        except subprocess.TimeoutExpired:
            each.process.kill()
