"""Planning a sweep: which jobs must be trained, and what data and disk space they need."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoModel

from lightning_ood.catalogue import get_benchmark
from lightning_ood.catalogue.loading import Need
from lightning_ood.catalogue.registry import BENCHMARKS, PAIR_SETS
from lightning_ood.catalogue.targets import targets_for
from lightning_ood.encoders.pretrained import load_config
from lightning_ood.errors import UserError
from lightning_ood.experiments.sweeps.jobs import Job
from lightning_ood.files import digest
from lightning_ood.identity import as_recorded
from lightning_ood.progress import progress
from lightning_ood.runs.claims import recipe_changes
from lightning_ood.runs.directory import Run
from lightning_ood.tables import FORMATS
from lightning_ood.training.recipe import RESULT_SETTINGS, check_same_training

Settings = Mapping[str, Any]
Recipe = dict[str, Any]
SettingsOf = Callable[[list[str]], Settings]  # Parses the arguments of `fit`, and loads nothing.
RecipeOf = Callable[[list[str], bool], Recipe]  # Loads the data and the models, and if asked the probes' files.

log = logging.getLogger(__name__)


def plan(
    jobs: Sequence[Job], root: Path, settings_of: SettingsOf, recipe_of: RecipeOf, prepare: bool, only_reads: bool
) -> dict[str, Settings]:
    """Set each job's GPUs, obstacle and source of weights, and return each experiment's settings.

    A faulty option stops the whole sweep before anything runs. If the sweep `only_reads` its runs, as it may on a
    machine without their data or models, a recipe that cannot be checked is no obstacle.
    """
    groups: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        if job.experiment:
            groups[job.experiment.name].append(job)
    arguments = {name: group[0].experiment.arguments for name, group in groups.items() if group[0].experiment}
    recipe = cache(lambda name: recipe_of(arguments[name], prepare))  # Seeds share it.
    settings = {}
    with progress("Reading the configs", "experiments", len(groups)) as bar:
        for name in groups:
            try:
                settings[name] = settings_of(arguments[name])
            except UserError as error:
                raise UserError(f"{name}: {error}") from error
            bar.update()
    with progress("Preparing" if prepare else "Checking recipes", "experiments", len(groups)) as bar:
        for name, group in groups.items():
            for job in group:
                job.gpus = _gpus(settings[name]["trainer"])
            _check_experiment(group, settings[name], partial(recipe, name), prepare, only_reads)
            bar.update()
    _share_weights({job: settings[name] for name, group in groups.items() for job in group}, root, recipe)
    for job in jobs:
        if not job.experiment:
            _check_members(job)
    return dict(settings)


def _check_experiment(
    group: Sequence[Job], settings: Settings, load_recipe: Callable[[], Recipe], prepare: bool, only_reads: bool
) -> None:
    """Set an obstacle on the jobs that cannot run. The recipe is slow to load, so it is loaded only if needed."""
    try:
        if missing := _missing_data(settings):
            raise UserError(f"missing data: {'; '.join(missing)}")
        if any(job.pending for job in group):
            _check_models(settings)
        started_runs = [Run(path.parent) for path in sorted(group[0].run.path.parent.glob("seed-*/recipe.json"))]
        recipe = load_recipe() if started_runs or prepare else {}
        for job in group if started_runs else ():
            run = job.run if job.run.started else started_runs[0]  # One folder's seeds have one recipe.
            stored = run.read_recipe()
            planned = as_recorded(recipe, stored) | ({"seed": job.seed} if run == job.run else {})
            if changes := recipe_changes(stored, planned):
                job.obstacle = f"{run.path} has another recipe: {'; '.join(changes)}. Choose another --run_dir."
    except UserError as error:
        if only_reads:
            log.warning("The recipe of %s was not checked: %s", group[0].run.path.parent, error)
        for job in () if only_reads else group:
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
    """Let jobs with the same training reuse the weights of one of them, or of a finished run in `root`."""
    pending = sorted((job for job in jobs if job.pending), key=lambda job: not job.run.started)
    trained: dict[str | None, list[Run]] = defaultdict(list)
    for path in sorted(root.glob("*/*/checkpoints/best.ckpt")) if pending else ():
        if (run := Run(path.parents[1])).finished and run.config.is_file():
            config = yaml.safe_load(run.config.read_bytes())
            trained[_training_key(config, config["seed_everything"])].append(run)
    owners, first = {job.run: job for job in jobs}, dict[str, Job]()
    for job in pending:
        if not (key := _training_key(jobs[job], job.seed)):
            continue
        source = next((run for run in trained[key] if _has_usable_weights(run, job, recipe)), None)
        source = source or first.setdefault(key, job).run
        if source != job.run and not job.run.checkpoint("last").is_file():
            job.weights_source = source
            if owner := owners.get(source):
                job.after, owner.checkpoint_is_reused = [owner], True


def _has_usable_weights(run: Run, job: Job, recipe: Callable[[str], Recipe]) -> bool:
    """Compare the recipes, since the files that equal settings name may have changed since `run` was trained."""
    assert job.experiment
    try:
        check_same_training(run, recipe(job.experiment.name), job.seed)
    except UserError:
        return False
    return True


def _training_key(settings: Settings, seed: int | None) -> str | None:
    """Return a hash that is equal for runs that differ only in what they score, or None if nothing is trained."""
    if "ood" not in settings or settings["trainer"]["max_epochs"] == 0:
        return None
    data = _data_options(settings)
    if isinstance(name := data.get("benchmark"), str) and name in BENCHMARKS:
        data["benchmark"] = BENCHMARKS[name].trains_on
    data["caps"] = [(data.get("caps") or {}).get(split) for split in ("train", "validation")]
    trainer = {key: settings["trainer"][key] for key in (*RESULT_SETTINGS, "callbacks", "max_time")}
    model = settings["model"].get("init_args", {})  # An earlier release's config lacks the options that are null here.
    used = {key: value for key, value in model.items() if value is not None}
    return digest(
        [seed, settings["model"]["class_path"], used, settings["data"]["class_path"], data, trainer, settings["probe"]]
    )


_BYTES_PER_TEXT = 1000  # A text's copies in `texts/` and `scores/`, and its scores.
_VIEWS = 4  # A run stores two pooled views of a text with the usual detectors, and about six with all.
_GUARD_VIEWS = 3  # About as many of each labelled text are kept in the guard.


def _data_options(settings: Settings) -> dict[str, Any]:
    return dict(settings["data"].get("init_args", settings["data"]))


def _missing_data(settings: Settings) -> list[str]:
    """Describe the data that is not on disk and cannot be downloaded."""
    data = _data_options(settings)
    files = [data.get(split) for split in ("train", "validation", "calibration", "test")]
    files += [*(data.get("ood") or {}).values(), *_targets(data).values()]
    # Without a table's suffix, a source may be the name of a Hugging Face data set.
    paths = [Path(file).expanduser() for file in files if isinstance(file, str)]
    absent = [f"no file {path}" for path in paths if path.suffix[1:].lower() in FORMATS and not path.exists()]
    manual = [need.data_set.name for need in _needs(settings) if not need.locate()]
    return absent + [f"{name} needs a manual download (see `lightning datasets`)" for name in manual]


def _check_models(settings: Settings) -> None:
    sections = [settings.get("model", {}).get("init_args"), settings.get("generator"), settings.get("classifier")]
    for section in filter(None, sections):
        if section.get("backbone"):
            _model_size(section["backbone"])


def downloads(settings: Settings) -> dict[str, float]:
    """Return the megabytes of each data file that is still to be downloaded."""
    locations = [location for need in _needs(settings) if (location := need.locate())]
    return {file.download.url: file.download.megabytes for at in locations for file in at.missing if file.download}


def disk_bytes(settings: Settings) -> tuple[float, float]:
    """Estimate the bytes of a finished run's checkpoints, and of all its other files."""
    if "generator" in settings:  # `paraphrase fit` keeps no optimiser state.
        generator, classifier = (_model_size(settings[key]["backbone"])[0] for key in ("generator", "classifier"))
        weights = 3 * generator + classifier
        return weights, weights
    model = settings["model"].get("init_args", {})
    weights, width = _model_size(model["backbone"]) if model.get("backbone") else (0, 0)
    trains = settings["trainer"]["max_epochs"] != 0
    tunes = trains and not model.get("freeze_encoder") and not model.get("classifier")
    checkpoints = int(trains)  # In copies of the weights, as is `guard`.
    if tunes:
        checkpoints += 4 if model.get("recadam") else 3  # Adam keeps two more numbers for each weight.
    guard, views = 0, _VIEWS if "ood" in settings else 0
    if "select_by" in model and settings["guard"]["detector"] is not None:
        guard, views = 2 if tunes else 1, views + _GUARD_VIEWS
    per_text = _BYTES_PER_TEXT + 4 * width * views
    return checkpoints * weights, guard * weights + per_text * sum(_split_sizes(settings))


def _targets(data: Settings) -> dict[str, str | None]:
    return targets_for("" if data.get("train") else str(data.get("benchmark")), data.get("targets", []))


def _needs(settings: Settings) -> list[Need]:
    data = _data_options(settings)
    name = None if data.get("train") or not isinstance(data.get("benchmark"), str) else data["benchmark"]
    if "ood" in settings:
        return BENCHMARKS[name].needs if name in BENCHMARKS else []
    targets = [
        Need(PAIR_SETS[each].data_set, ["test"]) for each in _targets(data) if each in PAIR_SETS and each != name
    ]
    return [*PAIR_SETS[name].needs, *targets] if name in PAIR_SETS else targets


def _split_sizes(settings: Settings) -> Iterator[int]:
    """Yield the size of each split from the catalogue, after caps."""
    caps = _data_options(settings).get("caps") or {}
    if "ood" in settings and _data_options(settings).get("benchmark") == "quickstart":  # It is shipped, and small.
        for name, texts in get_benchmark("quickstart").load().splits.items():
            yield min(len(texts), caps.get(name) or len(texts))
    for number, need in enumerate(_needs(settings)):
        for split in need.splits:
            own = number == 0 and split in ("train", "validation", "test")
            cap = caps.get(split) if own else caps.get(need.data_set.name) or caps.get("ood") or caps.get("targets")
            size = need.data_set.sizes.get(split, 0)
            yield min(size, cap or size)


@cache
def _model_size(backbone: str) -> tuple[int, int]:
    """Return the bytes of a model's weights, and its width. Only its small `config.json` is downloaded."""
    config = load_config(backbone)
    with torch.device("meta"):
        return 4 * sum(weights.numel() for weights in AutoModel.from_config(config).parameters()), config.hidden_size
