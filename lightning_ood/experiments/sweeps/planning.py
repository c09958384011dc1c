"""What each job of a sweep needs, and which of them must be trained."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import yaml

from lightning_ood.catalogue.registry import ALL_BENCHMARKS
from lightning_ood.errors import UserError
from lightning_ood.experiments.sweeps.jobs import Job
from lightning_ood.experiments.sweeps.needs import check_models, data_options, missing_data
from lightning_ood.files import digest
from lightning_ood.progress import progress
from lightning_ood.runs.claims import recipe_changes
from lightning_ood.runs.directory import Run
from lightning_ood.training.recipe import RESULT_SETTINGS, check_trained_alike

Settings = Mapping[str, Any]
Recipe = dict[str, Any]


class Inspector(Protocol):
    """What `fit` would make of some arguments."""

    def settings(self, arguments: list[str]) -> dict[str, Any]:
        """Its `config.yaml`. Nothing is loaded."""

    def recipe(self, arguments: list[str], probes: bool) -> dict[str, Any]:
        """This fetches and loads the data and the models, and on request the probes' files."""


def plan(jobs: Sequence[Job], root: Path, inspector: Inspector, prepare: bool) -> dict[str, Settings]:
    """Fill in the jobs, and return each experiment's settings. A faulty option stops all, before anything runs."""
    groups: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        if job.experiment:
            groups[job.experiment.name].append(job)
    arguments = {name: group[0].experiment.arguments for name, group in groups.items() if group[0].experiment}
    recipe = cache(lambda name: inspector.recipe(arguments[name], probes=prepare))  # Seeds share it.
    settings = {}
    with progress("Reading the configs", "experiments", len(groups)) as bar:
        for name in groups:
            try:
                settings[name] = inspector.settings(arguments[name])
            except UserError as error:
                raise UserError(f"{name}: {error}") from error
            bar.update()
    with progress("Preparing" if prepare else "Checking recipes", "experiments", len(groups)) as bar:
        for name, group in groups.items():
            for job in group:
                job.gpus = _gpus(settings[name]["trainer"])
            _check(group, settings[name], partial(recipe, name), prepare)
            bar.update()
    _share_weights({job: settings[name] for name, group in groups.items() for job in group}, root, recipe)
    for job in jobs:
        if not job.experiment:
            _check_members(job)
    return dict(settings)


def _check(group: Sequence[Job], settings: Settings, worked_out: Callable[[], Recipe], prepare: bool) -> None:
    """The recipe is worked out only if there is a run to compare it with."""
    try:
        if lacking := missing_data(settings):
            raise UserError(f"missing data: {'; '.join(lacking)}")
        if any(job.due for job in group):
            check_models(settings)
        beside = [Run(path.parent) for path in sorted(group[0].run.path.parent.glob("seed-*/recipe.json"))]
        recipe = worked_out() if beside or prepare else {}
        for job in group if beside else ():
            run = job.run if job.run.started else beside[0]  # One folder's seeds have one recipe.
            stored = run.read_recipe()
            if changes := recipe_changes(stored, recipe | ({"seed": job.seed} if run == job.run else {})):
                job.obstacle = f"{run.path} has another recipe: {'; '.join(changes)}. Choose another --run_dir."
    except UserError as error:
        for job in group:
            job.obstacle = " ".join(str(error).split())


def _check_members(ensemble: Job) -> None:
    if refused := [job.name for job in ensemble.after if job.obstacle]:
        ensemble.obstacle = f"it needs {', '.join(refused)}"
    elif ensemble.run.finished:
        now = [job.run.read_recipe()["recipe"] if job.run.started else None for job in ensemble.after]
        if now != [member["recipe"] for member in ensemble.run.read_results().get("members", [])]:
            ensemble.obstacle = "its folder holds an ensemble of other runs. Remove that folder."


def _gpus(trainer: Settings) -> int:
    devices = trainer["devices"]
    if trainer["accelerator"] == "cpu":
        return 0
    return len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdigit() else 1


def _share_weights(jobs: Mapping[Job, Settings], root: Path, recipe: Callable[[str], Recipe]) -> None:
    """Of the jobs that train alike one does, unless a finished run in `root` has the weights already."""
    due = sorted((job for job in jobs if job.due), key=lambda job: not job.run.started)
    trained: dict[str | None, list[Run]] = defaultdict(list)
    for path in sorted(root.glob("*/*/checkpoints/best.ckpt")) if due else ():
        if (run := Run(path.parents[1])).finished and run.config.is_file():
            config = yaml.safe_load(run.config.read_bytes())
            trained[_training(config, config["seed_everything"])].append(run)
    owners, first = {job.run: job for job in jobs}, dict[str, Job]()
    for job in due:
        if not (key := _training(jobs[job], job.seed)):
            continue
        lender = next((run for run in trained[key] if _can_lend(run, job, recipe)), None)
        lender = lender or first.setdefault(key, job).run
        if lender != job.run and not job.run.checkpoint("last").is_file():
            job.weights_source = lender
            if owner := owners.get(lender):
                job.after, owner.checkpoint_is_reused = [owner], True


def _can_lend(run: Run, job: Job, recipe: Callable[[str], Recipe]) -> bool:
    """The files behind equal settings may have changed since."""
    assert job.experiment
    try:
        check_trained_alike(run, recipe(job.experiment.name), job.seed)
    except UserError:
        return False
    return True


def _training(settings: Settings, seed: int | None) -> str | None:
    """Equal for runs that differ only in what they score. `fit` checks that again, by the recipes."""
    if "ood" not in settings or settings["trainer"]["max_epochs"] == 0:
        return None
    data = dict(data_options(settings))
    if isinstance(name := data.get("benchmark"), str) and name in ALL_BENCHMARKS:
        data["benchmark"] = ALL_BENCHMARKS[name].trains_on
    data["caps"] = [(data.get("caps") or {}).get(split) for split in ("train", "validation")]
    trainer = {key: settings["trainer"][key] for key in (*RESULT_SETTINGS, "callbacks", "max_time")}
    return digest([seed, settings["model"], settings["data"]["class_path"], data, trainer, settings["probe"]])
