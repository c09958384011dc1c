"""Training one model of sentence pairs, and `paraphrase fit`, which trains GAPX's four and makes a predictor."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import yaml
from pytorch_lightning import Callback, seed_everything

from lightning_ood.callbacks.results import ResultsWriter
from lightning_ood.callbacks.transfer import TransferTracker
from lightning_ood.data.pairs import PairData
from lightning_ood.files import digest, write_text
from lightning_ood.libraries import quiet_lightning
from lightning_ood.loggers.metrics_file import MetricsFile
from lightning_ood.loggers.wandb_runs import chosen_loggers, wandb_running
from lightning_ood.modules.base import read_matching_checkpoint
from lightning_ood.modules.pairs import Generator, PairClassifier, PairModule, pair_metrics
from lightning_ood.paraphrase.deciding import BLEND, Source
from lightning_ood.paraphrase.formulas import METHODS, ROLES, SWITCH, Calibration, calibrate, checked_c, choose_c
from lightning_ood.paraphrase.report import transfer_text
from lightning_ood.paraphrase.results import PairResultsWriter, corpus_results, finish_run
from lightning_ood.paraphrase.storage import PredictorState, save_predictor
from lightning_ood.report.page import ReportSettings
from lightning_ood.report.record import FinishedRun
from lightning_ood.runs.claims import default_path, folder_for, lock_run
from lightning_ood.runs.directory import Run
from lightning_ood.training.hardware import checking_settings, make_trainer
from lightning_ood.training.recipe import recipe_of
from lightning_ood.training.run import Training, complete_trainer_settings, is_rank_zero, print_finished

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class PairTraining(Training):
    module: PairModule
    data: PairData
    tracker: TransferTracker

    def _plan(self, trains: bool) -> dict[str, Any]:
        self.data.corpus  # noqa: B018 (Faulty data is refused before a folder is made.)
        return {}

    def _callbacks(self) -> tuple[list[Callback], ResultsWriter]:
        return [self.tracker], PairResultsWriter(self.run, self.report)

    def _table(self, results: dict[str, Any]) -> str:
        return transfer_text([FinishedRun(self.run, results)])

    def _begin(self, earlier: Run | None) -> dict[str, Any]:
        pairs = self.data.corpus.train.of_class(self.module.label).pairs
        if cut := sum(self.module.network.truncated(pairs)):
            log.warning("%d of %d training pairs are cut. Raise max_length to read them whole.", cut, len(pairs))
        return {"truncated": {"train": cut}}


@dataclass(kw_only=True)
class PairJob:
    """The settings of a command that trains several models. Loggers and callbacks are made afresh for each.

    Attributes:
        config: All settings, in plain values.
        trainer: Returns a Trainer's arguments.
        labelled_targets: Whether the targets' labels are read, which RCA* does not need.
    """

    config: dict[str, Any]
    trainer: Callable[[], dict[str, Any]]
    config_name: str | None
    run_dir: str | None
    labelled_targets: bool

    @cached_property
    def data(self) -> PairData:
        """The pairs. Use this before any model, so that faulty data or settings are refused before a download."""
        data = PairData(**self.config["data"])
        data.labelled_targets = self.labelled_targets
        data.corpus  # noqa: B018
        self.tracker()  # Checks the `track` section.
        return data

    @property
    def name(self) -> str:
        return self.config_name or f"paraphrase-{self.data.name}"

    @property
    def seed(self) -> int:
        return int(self.config["seed_everything"])

    @property
    def report(self) -> ReportSettings:
        return ReportSettings(**self.config["report"])

    def tracker(self) -> TransferTracker:
        return TransferTracker(**self.config["track"])

    def module(self, role: str, seed: int | None = None) -> PairModule:
        """Build the module for a role, seeded as `lightning fit` would seed it."""
        with checking_settings():
            seed_everything(self.seed if seed is None else seed, workers=True, verbose=False)
        kind, arguments = self._model(role)
        return kind(**arguments)

    def config_text(self, role: str | None = None) -> str:
        """Return the job's `config.yaml` or, with a `role`, the one with which `lightning fit` trains that model."""
        config = self.config
        if role:
            kind, arguments = self._model(role)
            config = {key: config[key] for key in ("seed_everything", "checkpoint_minutes", "data", "trainer", "track")}
            config["model"] = {"class_path": f"lightning_ood.modules.{kind.__name__}", "init_args": arguments}
        return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)

    def find_run(self, name: str, recipe: dict[str, Any]) -> Run:
        """Return the folder that is free or holds this recipe. If its run has finished, print the results."""
        run = folder_for({"seed": self.seed, **recipe}, default_path(name, self.seed), self.run_dir)
        if run.finished and is_rank_zero():
            print_finished(run, transfer_text([FinishedRun(run, run.read_results())]))
        return run

    @contextmanager
    def writing_to(self, run: Run, recipe: dict[str, Any]) -> Iterator[None]:
        """Lock the run's folder, and record its recipe and config."""
        with lock_run(run):
            run.write_recipe({"recipe": digest(recipe), "seed": self.seed, **recipe})
            write_text(run.config, self.config_text())
            yield

    def _model(self, role: str) -> tuple[type[PairModule], dict[str, Any]]:
        if role == "classifier":
            return PairClassifier, self.config["classifier"]
        return Generator, {"role": role, **self.config["generator"]}


def fit_gapx(job: PairJob) -> Run:
    """Train the models that have not finished, and combine them. Every rank calls this, and only rank 0 writes."""
    recipe = gapx_recipe(job)
    run = job.find_run(job.name, recipe)
    if run.finished:
        return run
    with job.writing_to(run, recipe) if is_rank_zero() else nullcontext():
        for number, role in enumerate(ROLES, start=1):
            model_run = run.model(role)
            if is_rank_zero():
                log.info("\nModel %d of 4: %s%s", number, role, " (finished already)" if model_run.finished else "")
            if not model_run.finished:
                _train(job, role, model_run)
            if is_rank_zero():  # It is three times the size of the weights, and serves only to continue training.
                model_run.checkpoint("last").unlink(missing_ok=True)
        if is_rank_zero():
            _combine(job, run, recipe["model"]["c"], digest(recipe))
    return run


def with_methods(columns: Mapping[str, Any], calibration: Calibration) -> dict[str, Any]:
    """Add λ and each method's scores to a table of the four models' values."""
    return {**columns, **calibration.columns({role: np.asarray(columns[role]) for role in ROLES})}


def with_blend(columns: Mapping[str, Any], source: Source) -> dict[str, Any]:
    """Add the scores that the blend gives a target when it is told nothing about it."""
    values = {role: np.asarray(columns[role]) for role in ROLES}
    return {**columns, BLEND: source.rule_for(values).scores(values)}


def record_target(results: dict[str, Any], name: str, table: Mapping[str, Any]) -> None:
    methods = [method for method in (*METHODS, BLEND) if method in table]  # An earlier release's run has no blend.
    results["transfer"][name] = {method: pair_metrics(np.asarray(table[method]), table["label"]) for method in methods}
    results["unfamiliar"][name] = float(np.mean(table["unfamiliarity"] >= SWITCH))


def gapx_recipe(job: PairJob) -> dict[str, Any]:
    """Return the job's recipe. It loads both backbones, so that a wrong name shows before hours of training."""
    c = None if job.config["c"] is None else checked_c(job.config["c"])
    data, settings, models = job.data, job.trainer(), {}
    for section, role in {"generator": "positive", "classifier": "classifier"}.items():
        module = job.module(role)
        complete_trainer_settings(settings, module, data)
        models[section] = {key: value for key, value in module.recipe().items() if key != "role"}
    settings["logger"] = False
    with quiet_lightning():
        return recipe_of(make_trainer(settings), data, model=models | {"c": c})


def _train(job: PairJob, role: str, run: Run) -> None:
    with ExitStack() as resources:
        training = PairTraining(
            module=job.module(role),
            data=job.data.fresh_copy(),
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
    source = Source(tables["validation"])
    save_predictor(PredictorState(models, calibration, source), run.predictor)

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
        **corpus_results(corpus),
        "transfer": {},
        "unfamiliar": {},
        "truncated": {"train": int(np.any([each.truncated(corpus.train.pairs) for each in models.values()], 0).sum())},
        "calibration": asdict(calibration),
        "epoch": min(each["epoch"] for each in found.values()),
    }
    run.write_split("train", corpus.train)
    for name, columns in tables.items():
        run.write_scores(name, table := with_blend(with_methods(columns, calibration), source))
        results["truncated"][name] = int(table["truncated"].sum())
        if name in corpus.targets:
            record_target(results, name, table)
    results["test"] = next(iter(results["transfer"].values()))["gapx"]
    title = f"{job.name}/{default_path(job.name, job.seed).name}"
    loggers = [MetricsFile(run.metrics), *chosen_loggers(job.trainer()["logger"], run.path, title)]
    with wandb_running(loggers, run.path, job.name, header):
        finish_run(run, results, loggers, 0, job.report)


def _trained(job: PairJob, role: str, run: Run) -> Any:
    module = job.module(role)
    module.load_state_dict(read_matching_checkpoint(module, run.checkpoint("best"))["state_dict"])
    return module.network


def _departures(results: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """List each departure once, with the models that it applies to unless it applies to all."""
    about: dict[str, list[str]] = {}
    for role, each in results.items():
        for note in each["departures"]:
            about.setdefault(note, []).append(role)
    return [note if len(roles) == len(ROLES) else f"{', '.join(roles)}: {note}" for note, roles in about.items()]
