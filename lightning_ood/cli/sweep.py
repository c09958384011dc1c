"""`lightning sweep`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from dataclasses import fields
from pathlib import Path
from textwrap import fill
from typing import Any

from lightning_ood.cli.configs import find_suite, read_yaml, shipped_suites
from lightning_ood.cli.options import new_parser
from lightning_ood.cli.repeats import with_files_joined
from lightning_ood.errors import UserError
from lightning_ood.experiments.sweeps import steps
from lightning_ood.experiments.sweeps.cluster import Request
from lightning_ood.experiments.sweeps.jobs import PROGRAM, jobs_of
from lightning_ood.experiments.sweeps.suite import Changes, experiments_of

_ABOUT = """\
Run a grid of configs, overlays and seeds, and report on it. The same command skips finished runs and continues
stopped ones. A suite is a YAML file:

  configs: [sst2, clinc]
  overlays: [[], scl]
  seeds: [0, 1, 2]
  set: {model.lr: [1e-5, 2e-5], trainer.max_epochs: 3}

"""


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise ArgumentTypeError(f"give a whole number from 1 up, and not {text!r}")
    return int(text)


def _parser() -> ArgumentParser:
    parser = new_parser(
        "sweep",
        _ABOUT + fill(f"Shipped suites: {', '.join(shipped_suites())}", 118, break_on_hyphens=False),
        usage="%(prog)s SUITE [options]",
        formatter_class=RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", metavar="SUITE", help="a file, or the name of a shipped suite")
    add("--run_dir", metavar="FOLDER", help="holds the runs, their logs and the report (default: runs/<suite>)")
    add("--config", action="append", default=[], metavar="OVERLAY", help="a further overlay for every run, such as cpu")
    add("--seeds", nargs="+", type=int, default=[], metavar="N", help="instead of the suite's")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an option of fit, for every run")
    add("--jobs", type=_positive, metavar="N", help="the most at once (default: one a GPU, or on SLURM no limit)")
    add("--drop_checkpoints", action="store_true", help="delete the checkpoints of finished runs")
    add("--prepare", action="store_true", help="fetch data, probing files and models; without --slurm, do no more")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--dry_run", action="store_true", help="list the jobs, missing data and the disk space needed")
    only("--report_only", action="store_true", help="print the status table and report on what has finished")
    add = parser.add_argument_group("SLURM").add_argument
    add("--slurm", action="store_true", help="submit job arrays, and return")
    add("--partition")
    add("--cpu_partition", help="for the jobs without a GPU, such as the report (default: --partition)")
    add("--account")
    add("--time", help="each job's limit, such as 4:00:00; one that reaches it is requeued, and continues")
    add("--nodes", type=_positive, metavar="N", help="for each run (default: 1)")
    add("--gpus", type=int, metavar="N", help="on each node; 0 for none (default: the config's devices, or 1)")
    add("--tasks", type=_positive, metavar="N", help="processes on each node, with --gpus 0 (default: 1)")
    add("--cpus", type=_positive, metavar="N", help="for each process")
    add("--mem", help="on each node, such as 32G")
    add("--sbatch", action="append", metavar="OPTION", help="any other option, as in --sbatch=--qos=low")
    return parser


def _parse(args: list[str]) -> Namespace:
    parser = _parser()
    options, rest = parser.parse_known_args(args)
    if rest:
        parser.error(f"unrecognised: {' '.join(rest)}. An option of fit is given as in --set trainer.max_epochs=1")
    slurm_only = [field.name for field in fields(Request) if field.name != "jobs"]
    if not options.slurm and (given := [name for name in slurm_only if getattr(options, name) is not None]):
        parser.error(f"--{given[0]} needs --slurm")
    if (options.gpus or 0) < 0 or (options.tasks and options.gpus not in (0, options.tasks)):
        parser.error("give --gpus N for one process a GPU, or --gpus 0 with --tasks N")
    if options.prepare and (options.dry_run or options.report_only):
        parser.error("--prepare goes with neither --dry_run nor --report_only")
    if wrong := [entry for entry in options.set if not entry.partition("=")[1]]:
        parser.error(f"--set {wrong[0]}: write KEY=VALUE, such as trainer.max_epochs=1")
    return options


def sweep(args: list[str]) -> int:
    options = _parse(args)
    path = find_suite(options.suite)
    suite = read_yaml(path)
    given_settings = with_files_joined([f"--{entry.removeprefix('--')}" for entry in options.set])
    settings = dict(entry.removeprefix("--").split("=", 1) for entry in given_settings)
    experiments = experiments_of(suite, path, Changes(options.config, options.seeds, settings))
    root = Path(str(options.run_dir or suite.get("run_dir") or Path("runs", path.stem))).expanduser()
    if root.is_file():
        raise UserError(f"{root} is a file. Name a folder as --run_dir.")
    jobs = jobs_of(experiments, root)

    from lightning_ood.cli.inspection import recipe_of, settings_of
    from lightning_ood.experiments.sweeps.planning import plan

    only_reads = options.report_only and not options.drop_checkpoints
    resolved = plan(jobs, root, settings_of, recipe_of, options.prepare, only_reads)
    if options.report_only:
        return steps.conclude(jobs, root, options.drop_checkpoints)
    runs_nothing = options.dry_run or (options.prepare and not options.slurm)
    if runs_nothing or options.slurm:
        steps.print_plan(jobs, root, resolved, options.drop_checkpoints)
    if options.slurm:
        given: dict[str, Any] = {field.name: getattr(options, field.name) for field in fields(Request)}
        given |= {"nodes": options.nodes or 1, "sbatch": options.sbatch or []}
        closing = [*PROGRAM, "sweep", *(arg for arg in args if arg != "--prepare"), "--report_only"]
        steps.submit_to_slurm(jobs, root, Request(**given), closing, options.drop_checkpoints, options.dry_run)
    if runs_nothing or options.slurm:
        return int(any(job.obstacle for job in jobs))
    return steps.run(jobs, root, options.jobs, options.drop_checkpoints)
