"""One call of `Trainer.fit` in a run directory."""

import os
import tempfile
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.utilities import rank_zero_info, rank_zero_only

from lightning_ood.callbacks.checkpoints import (
    EARLIER_BEST,
    BestCheckpoint,
    Continuity,
    DeferredSignals,
    LastCheckpoint,
    latest_row,
)
from lightning_ood.callbacks.results import ResultsWriter
from lightning_ood.data.base import BaseData
from lightning_ood.errors import UserError
from lightning_ood.files import digest, link_or_copy, replacing, write_text
from lightning_ood.identity import as_recorded
from lightning_ood.libraries import skip_training
from lightning_ood.loggers.metrics_file import LoggedStep, MetricsFile, read_rows
from lightning_ood.loggers.wandb_runs import chosen_loggers, wandb_running
from lightning_ood.modules.base import BaseModule, read_checkpoint, read_matching_checkpoint
from lightning_ood.report.page import ReportSettings
from lightning_ood.runs import claims
from lightning_ood.runs.directory import Run
from lightning_ood.training.hardware import explaining_fit_failures, make_trainer, mention_idle_gpus
from lightning_ood.training.recipe import check_same_training, departures_of, recipe_of

CHECKPOINT_MINUTES = 15.0


def is_rank_zero() -> bool:
    """Return whether this process is rank 0. It works before the ranks are connected."""
    return bool(rank_zero_only(lambda: True)()) and not int(os.environ.get("NODE_RANK", 0))


def print_finished(run: Run, table: str) -> None:
    print(f"{table}\nThe run in {run.path} had finished already.")


def complete_trainer_settings(settings: dict[str, Any], module: BaseModule, data: BaseData) -> None:
    """Give the Trainer's settings a number of epochs, and refuse those that a run cannot work with."""
    if settings["max_epochs"] is None and settings["max_steps"] == -1:  # Lightning would take 1000.
        own = module.default_epochs(len(data.split("train")))
        settings["max_epochs"] = own or data.default_epochs() or module.published["max_epochs"][0]
    if 0 in (settings["max_steps"], settings["limit_train_batches"]) or not module.fine_tunes:
        settings["max_epochs"] = 0
    if settings["max_epochs"] == 0 and str(settings["precision"]).endswith("16-true"):
        settings["precision"] = settings["precision"].replace("true", "mixed")  # Only training rounds the weights.
    if settings["enable_checkpointing"] is False:
        raise UserError("A run is evaluated from its best checkpoint. Remove trainer.enable_checkpointing=false.")
    if settings["val_check_interval"] == 0 and isinstance(settings["val_check_interval"], int):
        raise UserError("trainer.val_check_interval is 0. For no validation, use --trainer.limit_val_batches 0.")
    if settings["overfit_batches"]:
        raise UserError("trainer.overfit_batches is not supported. Use --data.caps.train to train on a few texts.")


class ReplacingCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint atomically in its own folder. Lightning's would copy it from the temporary folder."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):  # A user's own checkpoint in remote storage.
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(Path(path)) as temporary, temporary.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # After a failed write, as on a full disk, torch fails to close its archive.
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise


def _rewind_best(run: Run, step: int) -> None:
    """Restore `best.ckpt` to what it was at `step`, from which training is about to continue."""
    best, earlier = run.checkpoint("best"), run.checkpoint(EARLIER_BEST)
    for path in (earlier, best):
        if path.is_file() and (not step or read_checkpoint(path)["global_step"] > step):
            path.unlink()
    if earlier.is_file() and not best.is_file():
        earlier.replace(best)
    earlier.unlink(missing_ok=True)


@dataclass(kw_only=True)
class Training(ABC):
    """One training run. `prepare` locks the folder and builds the Trainer, and `start` records the recipe and trains.

    Attributes:
        name: The default folder is `runs/<name>/seed-<seed>`.
        resources: Holds the folder's lock and the wandb run until the caller closes it.
        weights_source: A finished run whose weights take the place of training.
    """

    module: BaseModule
    data: BaseData
    report: ReportSettings
    name: str
    seed: int | None
    resources: ExitStack
    checkpoint_minutes: float = CHECKPOINT_MINUTES
    weights_source: Run | None = None

    @abstractmethod
    def _plan(self, trains: bool) -> dict[str, Any]:
        """Check the task's settings before anything is written, and return the task's own parts of the recipe."""

    @abstractmethod
    def _callbacks(self) -> tuple[list[Callback], ResultsWriter]:
        """Return the monitoring callbacks and the results writer."""

    @abstractmethod
    def _begin(self, earlier: Run | None) -> dict[str, Any]:
        """Return extra entries for `recipe.json`, on rank 0. `earlier` is the run that the weights come from."""

    @abstractmethod
    def _table(self, results: dict[str, Any]) -> str:
        """Format a finished run's results for printing."""

    def prepare(self, settings: dict[str, Any], run_dir: str | None, ckpt_path: str | Path | None) -> Trainer:
        """Return a stock Trainer with `settings`, plus the run's callbacks and loggers."""
        complete_trainer_settings(settings, self.module, self.data)
        if not self.checkpoint_minutes >= 0:
            raise UserError(f"checkpoint_minutes is {self.checkpoint_minutes}. Give 0 or more, or .inf for never.")
        self._recipe_parts = self._plan(trains=settings["max_epochs"] != 0)
        if settings["fast_dev_run"]:  # A trial run leaves no files.
            run_dir, ckpt_path = self.resources.enter_context(tempfile.TemporaryDirectory()), None
        self.ckpt_path = ckpt_path
        self.run = self._lock_folder(run_dir)
        self.metrics = MetricsFile(self.run.metrics)
        monitors, self.writer = self._callbacks()
        signals = DeferredSignals()
        own = [signals, Continuity(), *monitors, self.writer]
        if self.module.monitor:  # Two callbacks, as `save_last` with a monitor saves only when the metric improves.
            own.append(BestCheckpoint(self.run, *self.module.monitor))
        own.append(LastCheckpoint(self.run, self.checkpoint_minutes, signals))
        title = f"{self.name}/{claims.default_path(self.name, self.seed).name if run_dir else self.run.path.name}"
        settings |= {
            "callbacks": [*([] if settings["fast_dev_run"] else own), *settings["callbacks"]],
            "logger": [self.metrics, *chosen_loggers(settings["logger"], self.run.path, title)],
            "default_root_dir": settings["default_root_dir"] or self.run.path,
        }
        self.trainer = make_trainer(settings)
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = ReplacingCheckpointIO()
        return self.trainer

    def recipe(self) -> dict[str, Any]:
        return recipe_of(self.trainer, self.data, model=self.module.recipe(), **self._recipe_parts)

    def start(self, config: str) -> None:
        """Train and evaluate. `config` is the text of the run's `config.yaml`."""
        recipe = self.recipe()
        if self.ckpt_path and self.run.existing_entries():
            recipe = as_recorded(recipe, self.run.read_recipe())
            self._check_same_recipe(recipe)
        if self.ckpt_path and self.run.finished:
            if is_rank_zero():
                print_finished(self.run, self._table(self.run.read_results()))
            return
        header: dict[str, Any] = {"benchmark": self.data.name, "backbone": self.module.backbone}
        if classifier := self.module.hparams.get("classifier"):
            header["classifier"] = classifier
        header |= {"seed": self.seed, "variant": self.module.variant, "recipe": digest(recipe)}
        header["departures"] = departures_of(recipe, self.module, self.data)
        self.writer.header = header
        checkpoint = self._resume_checkpoint()
        if weights_source := None if checkpoint or self.trainer.max_epochs == 0 else self.weights_source:
            check_same_training(weights_source, recipe, self.seed)
            rank_zero_info(f"Taking the weights of {weights_source.path}, which had the same training.")
            self.writer.steps = weights_source.read_results()["steps"]
            skip_training(self.trainer)
        if is_rank_zero():
            history = self._history(checkpoint, weights_source)
            self.metrics.begin_with(history)
            header |= (records := self._begin(earlier=self.run if checkpoint else weights_source))
            self.resources.callback(self._clean_up_after_stop, was_empty=not self.run.existing_entries())
            identity = {key: header[key] for key in ("recipe", "seed")}
            self.run.write_recipe(identity | records | self.module.origins() | recipe)
            write_text(self.run.config, config)
            _rewind_best(self.run, read_checkpoint(checkpoint)["global_step"] if checkpoint else 0)
            if weights_source:
                link_or_copy(weights_source.checkpoint("best"), self.run.checkpoint("best"))
            described = header | {key: recipe[key] for key in ("trainer", *self._recipe_parts)}
            self.resources.enter_context(
                wandb_running(self.trainer.loggers, self.run.path, self.name, described, history)
            )
        mention_idle_gpus(self.trainer)
        with explaining_fit_failures(self.trainer):
            self.trainer.fit(self.module, datamodule=self.data, ckpt_path=checkpoint, weights_only=True)

    def _history(self, checkpoint: Path | None, weights_source: Run | None) -> list[LoggedStep]:
        """Return the rows that were logged up to the starting weights. Later rows will be logged again."""
        if weights_source:  # Its tracked metrics are for its own detectors and OOD sets.
            return read_rows(weights_source.metrics, self.writer.steps["done"], without=("track/", "cka/"))
        if not checkpoint:
            return []
        saved = read_matching_checkpoint(self.module, checkpoint)
        rows, step = read_rows(self.run.metrics, saved["global_step"]), saved["global_step"] - 1
        lost = not any(at == step and "train/loss" in metrics for at, metrics in rows)
        return [*rows, (step, row)] if lost and (row := latest_row(saved)) else rows

    def _lock_folder(self, run_dir: str | None) -> Run:
        path = Path(run_dir).expanduser() if run_dir else claims.default_path(self.name, self.seed)
        if self.ckpt_path and not run_dir:
            path = claims.find_unfinished_run(path)
        if not is_rank_zero():
            return Run(path)
        if self.ckpt_path:
            lock = claims.lock_run(Run(path))
        else:
            lock = claims.lock_new_run(path) if run_dir else claims.lock_first_free_run(path)
        run = self.resources.enter_context(lock)
        rank_zero_info(f"Run directory: {run.path}" + ("" if run.path == path else f" ({path} holds another run)"))
        return run

    def _clean_up_after_stop(self, was_empty: bool) -> None:
        """Empty the folder of a run that failed before its first step, or else say how to continue the run."""
        if self.run.finished or self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        written = self.run.existing_entries()
        if was_empty and not self.trainer.global_step and all((self.run.path / name).is_file() for name in written):
            for name in written:
                (self.run.path / name).unlink()
        else:
            rank_zero_info(f"The run has not finished. Continue it: {self.run.resume_command}")

    def _resume_checkpoint(self) -> Path | None:
        """Return the checkpoint to continue from. With `last` and no checkpoint yet, the run starts again."""
        if not self.ckpt_path:
            return None
        last = self.run.checkpoint("last")
        if str(self.ckpt_path) == "last":
            if not last.is_file():
                rank_zero_info(f"{self.run.path} has no checkpoint yet, so training starts from the beginning.")
            return last if last.is_file() else None
        path = Path(self.ckpt_path)
        if not path.is_file() or "optimizer_states" not in read_matching_checkpoint(self.module, path):
            raise UserError(f"{path} is not a checkpoint that training can continue from. Use --ckpt_path last.")
        if not path.resolve().is_relative_to(self.run.path.resolve()):
            raise UserError(
                f"{path} is not in {self.run.path}. A run continues in its own folder: give that as --run_dir."
            )
        return path

    def _check_same_recipe(self, recipe: dict[str, Any]) -> None:
        if changes := claims.recipe_changes(self.run.read_recipe(), recipe | {"seed": self.seed}):
            other = "" if self.run.finished else f", or continue that one as it was: {self.run.resume_command}"
            raise UserError(
                f"The run in {self.run.path} has another recipe: {'; '.join(changes)}. "
                f"Start a new run in another --run_dir{other or '.'}"
            )
