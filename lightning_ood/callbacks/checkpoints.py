"""A run's two checkpoints, written whole and found again wherever the run has moved."""

import time
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.utilities import rank_zero_warn

from lightning_ood.callbacks.signals import HeldSignals, held_signals
from lightning_ood.files import link_or_copy, replacing
from lightning_ood.modules.base import BaseModule, placement_of, read_checkpoint
from lightning_ood.runs.directory import Run

# The best checkpoint as it was when `last.ckpt` was written. It is kept from when a better one replaces it until the
# next `last.ckpt`, since a run that is continued in that time abandons the steps behind the better one.
_EARLIER_BEST = "best-before"


class ReplacingCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through the system's temporary folder, which from another disk means a copy."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):  # A user's own checkpoint in remote storage.
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(Path(path)) as temporary, temporary.open("wb") as file:
            torch.save(checkpoint, file)


class _RunCheckpoint(ModelCheckpoint):
    """Lightning's own forgets the best score once the folder has another path, and then overwrites the best weights."""

    def __init__(self, run: Run, **settings: Any) -> None:
        super().__init__(dirpath=run.checkpoint("best").parent, enable_version_counter=False, **settings)
        self._run = run

    @property
    def state_key(self) -> str:
        return f"lightning_ood.{self.filename}"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def here(path: str) -> str:
            return path and str(Path(str(self.dirpath), Path(path).name))

        paths = {key: here(value) for key, value in state_dict.items() if key.endswith("_model_path")}
        scores = {here(path): score for path, score in state_dict["best_k_models"].items()}
        super().load_state_dict(state_dict | paths | {"dirpath": self.dirpath, "best_k_models": scores})


class _BestCheckpoint(_RunCheckpoint):
    def __init__(self, run: Run, monitor: str, mode: str) -> None:
        super().__init__(
            run, filename="best", monitor=monitor, mode=mode, save_weights_only=True, save_on_train_epoch_end=False
        )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        best, earlier = self._run.checkpoint("best"), self._run.checkpoint(_EARLIER_BEST)
        if keeps := trainer.is_global_zero and best.is_file() and not earlier.is_file():
            link_or_copy(best, earlier)
        try:
            super().on_validation_end(trainer, pl_module)
        finally:
            if keeps and best.samefile(earlier):  # It was not replaced.
                earlier.unlink()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._run.checkpoint("best").is_file():  # A score without its weights must not keep others from being saved.
            super().load_state_dict(state_dict)
        elif state_dict["best_model_path"]:
            rank_zero_warn("The best weights up to this step are gone, so the best of the later ones will be selected.")


def rewind_best(run: Run, step: int) -> None:
    """Make `best.ckpt` what it was at `step`, from which training is about to go on."""
    best, earlier = run.checkpoint("best"), run.checkpoint(_EARLIER_BEST)
    for path in (earlier, best):
        if path.is_file() and (not step or read_checkpoint(path)["global_step"] > step):
            path.unlink()
    if earlier.is_file() and not best.is_file():
        earlier.replace(best)
    earlier.unlink(missing_ok=True)


class _LastCheckpoint(_RunCheckpoint):
    """Written after each epoch, every so many minutes, and when the process is told to end."""

    def __init__(self, run: Run, minutes: float, signals: HeldSignals) -> None:
        super().__init__(run, filename="last", save_on_train_epoch_end=True)
        self._seconds = 60 * minutes
        self._saved_at = time.monotonic()
        self._signals = signals

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if _between_steps(trainer, batch_idx):
            due, signals = self._agree(trainer)
            if due or signals:
                trainer.save_checkpoint(self._run.checkpoint("last"), weights_only=False)
                self._after_saving(trainer, signals)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._after_saving(trainer, self._agree(trainer)[1])

    def _agree(self, trainer: Trainer) -> tuple[bool, set[int]]:
        """Whether it is time on any rank, and the signals that any has had."""
        numbers = held_signals()
        own = [time.monotonic() - self._saved_at >= self._seconds, *(each in self._signals.noted for each in numbers)]
        due, *noted = placement_of(trainer).on_any_rank(own)
        return due, set(compress(numbers, noted))

    def _after_saving(self, trainer: Trainer, signals: set[int]) -> None:
        if trainer.is_global_zero:
            self._run.checkpoint(_EARLIER_BEST).unlink(missing_ok=True)
        self._saved_at = time.monotonic()
        self._signals.obey(signals)


def _between_steps(trainer: Trainer, batch_idx: int) -> bool:
    """Whether the next thing is another step. A resumed Trainer loses half-summed gradients and a due validation."""
    done = batch_idx + 1
    counted = done if trainer.check_val_every_n_epoch else trainer.fit_loop.total_batch_idx + 1
    validates = trainer.enable_validation and trainer.val_check_batch and counted % trainer.val_check_batch == 0
    ends = done == trainer.num_training_batches or trainer.global_step == trainer.max_steps or trainer.should_stop
    return done % trainer.accumulate_grad_batches == 0 and not validates and not ends


def run_checkpoints(run: Run, module: BaseModule, minutes: float, signals: HeldSignals) -> list[ModelCheckpoint]:
    """Two callbacks, because `save_last` beside a monitor writes only when the metric improves."""
    last = _LastCheckpoint(run, minutes, signals)
    return [_BestCheckpoint(run, *module.monitor), last] if module.monitor else [last]
