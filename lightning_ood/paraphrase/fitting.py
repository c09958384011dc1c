"""`paraphrase fit`: GAPX's four runs in turn, and the predictor that they make."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np

from lightning_ood.files import digest, write_text
from lightning_ood.libraries import quiet_lightning
from lightning_ood.loggers.metrics_file import MetricsFile
from lightning_ood.loggers.wandb_runs import chosen_loggers, wandb_running
from lightning_ood.modules.base import read_matching_checkpoint
from lightning_ood.paraphrase import storage
from lightning_ood.paraphrase.calibration import Calibration, calibrate, choose_c
from lightning_ood.paraphrase.callbacks import described, finish
from lightning_ood.paraphrase.evaluation import methods_on
from lightning_ood.paraphrase.formulas import ROLES, SWITCH
from lightning_ood.paraphrase.training import PairJob, PairTraining
from lightning_ood.paraphrase.transfer import transfer_text
from lightning_ood.report.record import FinishedRun
from lightning_ood.report.settings import ReportSettings
from lightning_ood.runs.claims import default_path, folder_for, lock_run
from lightning_ood.runs.directory import Run
from lightning_ood.training.hardware import make_trainer
from lightning_ood.training.recipe import recipe_of
from lightning_ood.training.run import complete_trainer_settings, is_rank_zero

log = logging.getLogger(__name__)


def fit_gapx(job: PairJob, c: float | None) -> Run:
    """Take up whatever is not finished. Each process of a DDP run calls this, and rank 0 alone writes."""
    recipe = gapx_recipe(job, c)
    identity = {"seed": job.seed, **recipe}
    run = folder_for(identity, default_path(job.name, job.seed), job.run_dir)
    if run.finished:
        if is_rank_zero():
            print(
                f"{transfer_text([FinishedRun(run, run.read_results())])}\nThe run in {run.path} had finished already."
            )
        return run
    with ExitStack() as stack:
        if is_rank_zero():
            stack.enter_context(lock_run(run))
            run.write_recipe({"recipe": digest(recipe), **identity})
            write_text(run.config, job.config_text())
        for number, role in enumerate(ROLES, start=1):
            own = run.model(role)
            if is_rank_zero():
                log.info("\nModel %d of 4: %s%s", number, role, " (finished already)" * own.finished)
            if not own.finished:
                _train(job, role, own)
            if is_rank_zero():
                own.checkpoint("last").unlink(missing_ok=True)  # Three times the weights, and only for continuing.
        if is_rank_zero():
            _combine(job, run, c, digest(recipe))
    return run


def with_methods(columns: Mapping[str, Any], calibration: Calibration) -> dict[str, Any]:
    """A table of the four models' values, with λ and each method's scores."""
    return {**columns, **calibration.columns({role: np.asarray(columns[role]) for role in ROLES})}


def record_target(results: dict[str, Any], name: str, table: Mapping[str, Any]) -> None:
    results["transfer"][name] = methods_on(table)
    results["unfamiliar"][name] = float(np.mean(table["unfamiliarity"] >= SWITCH))


def gapx_recipe(job: PairJob, c: float | None) -> dict[str, Any]:
    """Loading both backbones now also shows a wrong name before hours of training."""
    settings, models = job.trainer(), {}
    for section, role in {"generator": "positive", "classifier": "classifier"}.items():
        module = job.module(role)
        complete_trainer_settings(settings, module, job.data)
        models[section] = {key: value for key, value in module.recipe().items() if key != "role"}
    settings["logger"] = False
    with quiet_lightning():
        return recipe_of(make_trainer(settings), job.data, model=models | {"c": c})


def _train(job: PairJob, role: str, run: Run) -> None:
    with ExitStack() as resources:
        training = PairTraining(
            module=job.module(role),
            data=job.data.anew(),
            tracker=job.tracker(),
            report=ReportSettings(enabled=False),
            name=f"{job.name}-{role}",
            seed=job.seed,
            checkpoint_minutes=job.config["checkpoint_minutes"],
            resources=resources,
        )
        training.prepare(job.trainer(), str(run.path), "last" if run.started else None)
        training.start(job.config_text(role))


def _combine(job: PairJob, run: Run, c: float | None, recipe: str) -> None:
    corpus, runs = job.data.corpus, {role: run.model(role) for role in ROLES}
    tables: dict[str, dict[str, Any]] = {}
    for name in corpus.held_out:
        parts = [each.read_scores(name) for each in runs.values()]
        tables[name] = {
            key: np.array(values) if key in ROLES else values for part in parts for key, values in part.items()
        }
        tables[name]["truncated"] = np.any([part["truncated"] for part in parts], axis=0)
    c_from = "given" if c is not None else "calibration" if corpus.calibration else "validation"
    c = choose_c(tables[c_from]["positive"], tables[c_from]["label"]) if c is None else c
    calibration = calibrate(tables["validation"]["distribution"], c, c_from)
    log.info("\nSaving the predictor.")
    models = {role: _trained(job, role, each) for role, each in runs.items()}
    storage.save(models, calibration, run.predictor)

    found = {role: each.read_results() for role, each in runs.items()}
    header = {
        "benchmark": job.data.name,
        "backbone": found["positive"]["backbone"],
        "classifier": found["classifier"]["backbone"],
        "seed": job.seed,
        "variant": "gapx",
        "recipe": recipe,
        "departures": _departures(found),
    }
    other = header["classifier"].rpartition("/")[2]
    if job.data.published and other in ("bert-base-uncased", "bart-base"):  # As baselines, they are the paper's.
        header["departures"].append(f"classifier: backbone is {header['classifier']} (the paper: roberta-base)")
    results: dict[str, Any] = {
        **header,
        **described(corpus),
        "transfer": {},
        "unfamiliar": {},
        "truncated": {"train": int(np.any([each.truncated(corpus.train.pairs) for each in models.values()], 0).sum())},
        "calibration": asdict(calibration),
        "epoch": min(each["epoch"] for each in found.values()),
    }
    run.write_split("train", corpus.train)
    for name, columns in tables.items():
        run.write_scores(name, table := with_methods(columns, calibration))
        results["truncated"][name] = int(table["truncated"].sum())
        if name in corpus.targets:
            record_target(results, name, table)
    results["test"] = next(iter(results["transfer"].values()))["gapx"]
    loggers = [MetricsFile(run.metrics), *chosen_loggers(job.trainer()["logger"], run.path, job.title)]
    with wandb_running(loggers, run.path, job.name, header):
        finish(run, results, loggers, 0, job.report)


def _trained(job: PairJob, role: str, run: Run) -> Any:
    module = job.module(role)
    module.load_state_dict(read_matching_checkpoint(module, run.checkpoint("best"))["state_dict"])
    return module.network


def _departures(results: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Each once, with the models that it is about unless it is about all."""
    about: dict[str, list[str]] = {}
    for role, each in results.items():
        for note in each["departures"]:
            about.setdefault(note, []).append(role)
    return [note if len(roles) == len(ROLES) else f"{', '.join(roles)}: {note}" for note, roles in about.items()]
