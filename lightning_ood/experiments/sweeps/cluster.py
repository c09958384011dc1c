"""A sweep as SLURM job arrays. Users' values reach `sbatch` as arguments, and the scripts only in quotes."""

import getpass
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.experiments.sweeps.jobs import ATTEMPT, PROGRAM, Job
from lightning_ood.files import digest, write_text

_MOST_TASKS = 1000  # SLURM's default MaxArraySize is 1001.
_MOST_RESTARTS = 100
_WARNING_SECONDS = 120


@dataclass(frozen=True)
class Request:
    """What each job asks SLURM for. `gpus` and `tasks` are for each node, and by default follow the job's config."""

    partition: str | None
    cpu_partition: str | None
    account: str | None
    time: str | None
    nodes: int
    gpus: int | None
    tasks: int | None
    cpus: int | None
    mem: str | None
    jobs: int | None
    sbatch: Sequence[str]


@dataclass(frozen=True)
class _Resources:
    nodes: int = 1
    gpus: int = 0
    tasks: int = 1


@dataclass(frozen=True)
class Submission:
    script: Path
    text: str
    options: list[str]
    about: str

    def command(self, after: Sequence[str]) -> list[str]:
        dependency = [f"--dependency=afterany:{':'.join(after)}"] if after else []
        return ["sbatch", "--parsable", *self.options, *dependency, str(self.script)]


def submissions(
    jobs: Sequence[Job], root: Path, request: Request, closing: Sequence[str], drop_checkpoints: bool
) -> list[Submission]:
    """Return job arrays, grouped by resources, and a last job that runs `closing`.

    Each waits for the one before, so that the limit on simultaneous jobs holds for the whole sweep.
    """
    groups: dict[tuple[int, _Resources], list[Job]] = defaultdict(list)
    for job in (job for job in jobs if job.pending):
        groups[_stage(job), _resources(job, request)].append(job)
    found = []
    for (_, resources), group in sorted(groups.items(), key=lambda item: item[0][0]):
        for start in range(0, len(group), _MOST_TASKS):
            part = group[start : start + _MOST_TASKS]
            array = f"--array=0-{len(part) - 1}" + (f"%{request.jobs}" if request.jobs else "")
            options = [*_options(root, request, resources, root / "logs/slurm-", "%A_%a.log"), array]
            if part[0].experiment:  # Only `fit` handles the warning signal, which would kill any other command.
                options.append(f"--signal=USR1@{_WARNING_SECONDS}")
            text = _array_script(part, resources, drop_checkpoints)
            found.append((text, [*options, *request.sbatch], f"{len(part)} job(s)"))
    options = [*_options(root, request, _Resources(), root / "logs/report", ".log"), *request.sbatch]
    found.append((f"#!/bin/bash\nexec {shlex.join(closing)}\n", options, "the status table and the report"))
    return [Submission(root.absolute() / f"slurm/step-{n}.sh", *each) for n, each in enumerate(found, start=1)]


def submit(steps: Sequence[Submission], root: Path) -> list[str]:
    """Submit the steps and return their job ids. If SLURM refuses one, the earlier ones are cancelled."""
    if queued := _call(["squeue", "--noheader", "--format=%F", f"--user={getpass.getuser()}", f"--name={_name(root)}"]):
        ids = " ".join(dict.fromkeys(queued.split()))
        raise UserError(f"A sweep into {root} is still in the queue. Wait for it, or end it with: scancel {ids}")
    (root / "logs").mkdir(parents=True, exist_ok=True)
    submitted: list[str] = []
    try:
        for step in steps:
            write_text(step.script, step.text)
            submitted.append(_call(step.command(submitted[-1:])).splitlines()[-1].partition(";")[0])
    except UserError as error:
        if submitted:
            _call(["scancel", *submitted])
        raise UserError(f"{error}\nNothing of this sweep is in the queue.") from error
    return submitted


def _stage(job: Job) -> int:
    """Return a job's place in the order: after the jobs whose weights it reuses, and last for an ensemble."""
    return 1 + max((_stage(each) for each in job.after if each.pending), default=-1) if job.experiment else 2


def _resources(job: Job, request: Request) -> _Resources:
    if not job.experiment:
        return _Resources()
    gpus = job.gpus if request.gpus is None else request.gpus
    return _Resources(request.nodes, gpus, request.tasks or max(gpus, 1))


def _name(root: Path) -> str:
    return f"lightning_ood-{digest(str(root.resolve()))[:8]}"


def _options(root: Path, request: Request, resources: _Resources, log: Path, pattern: str) -> list[str]:
    options = {
        "job-name": _name(root),
        "chdir": Path.cwd(),
        "output": str(log.absolute()).replace("%", "%%") + pattern,
        "partition": (not resources.gpus and request.cpu_partition) or request.partition,
        "account": request.account,
        "time": request.time,
        "nodes": resources.nodes,
        "ntasks-per-node": resources.tasks,
        "gres": resources.gpus and f"gpu:{resources.gpus}",
        "cpus-per-task": request.cpus,
        "mem": request.mem,
    }
    return [*(f"--{key}={value}" for key, value in options.items() if value), "--requeue", "--export=ALL"]


def _array_script(jobs: Sequence[Job], resources: _Resources, drop_checkpoints: bool) -> str:
    devices = [f"--trainer.devices={resources.tasks}", f"--trainer.num_nodes={resources.nodes}"]
    if not resources.gpus:
        devices.append("--trainer.accelerator=cpu")
    cases = []
    for number, job in enumerate(jobs):
        command = [*PROGRAM, *job.arguments, *(devices if job.experiment else [])]
        dropped = map(str, job.checkpoints if drop_checkpoints else [])
        cases += [f"{number})", f"    run={shlex.quote(str(job.run.path))}", f"    log={shlex.quote(str(job.log))}"]
        cases += [f"    command=({shlex.join(command)})"]
        cases += [f"    weights={shlex.quote(str(job.weights_source.path))}"] if job.weights_source else []
        cases += [f"    dropped=({shlex.join(dropped)}) ;;"]
    lines = [
        "#!/bin/bash",
        "weights=",
        'case "$SLURM_ARRAY_TASK_ID" in',
        *cases,
        "esac",
        'if [ -n "$weights" ] && [ -f "$weights/results.json" ]; then command+=("--weights_from=$weights"); fi',
        'exec >>"$log" 2>&1',
        f'echo; echo "{ATTEMPT}${{command[*]}}"',
        f'if [ "${{SLURM_RESTART_COUNT:-0}}" -ge {_MOST_RESTARTS} ]; then',
        f'    echo "error: requeued {_MOST_RESTARTS} times. Give a longer --time."',
        "    exit 1",
        "fi",
        "# srun does not take this over from sbatch in every version of SLURM.",
        'export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}" PYTHONUNBUFFERED=1',
        'srun --kill-on-bad-exit=1 --wait=0 "${command[@]}" && [ -f "$run/results.json" ] && rm -f -- "${dropped[@]}"',
    ]
    return "\n".join(lines) + "\n"


def _call(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    except FileNotFoundError:
        raise UserError(f"There is no `{command[0]}` here. Submit from a cluster's login node.") from None
    if done.returncode:
        raise UserError(f"{command[0]} refused: {done.stderr.strip()}")
    return done.stdout.strip()
