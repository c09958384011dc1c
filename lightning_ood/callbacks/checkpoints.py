"""A run's two checkpoints, written whole and found again wherever the run has moved."""

import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lightning_ood.callbacks.signals import HeldSignals
from lightning_ood.files import replacing
from lightning_ood.modules.base import BaseModule, placement_of
from lightning_ood.runs.directory import Run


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

    @property
    def state_key(self) -> str:
        return f"lightning_ood.{self.filename}"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def here(path: str) -> str:
            return path and str(Path(str(self.dirpath), Path(path).name))

        paths = {key: here(value) for key, value in state_dict.items() if key.endswith("_model_path")}
        scores = {here(path): score for path, score in state_dict["best_k_models"].items()}
        super().load_state_dict(state_dict | paths | {"dirpath": self.dirpath, "best_k_models": scores})


class _LastCheckpoint(_RunCheckpoint):
    """Written after each epoch, every so many minutes, and when the process is told to end."""

    def __init__(self, minutes: float, signals: HeldSignals, **place: Any) -> None:
        super().__init__(filename="last", save_on_train_epoch_end=True, **place)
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
                trainer.save_checkpoint(Path(str(self.dirpath), "last.ckpt"), weights_only=False)
                self._after_saving(signals)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._after_saving(self._agree(trainer)[1])

    def _agree(self, trainer: Trainer) -> tuple[bool, set[int]]:
        """Whether it is time on any rank, and the signals that any has had."""
        own = time.monotonic() - self._saved_at >= self._seconds, set(self._signals.noted)
        ranks = placement_of(trainer).gather(own)
        return any(due for due, _ in ranks), {number for _, signals in ranks for number in signals}

    def _after_saving(self, signals: set[int]) -> None:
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
    place: dict[str, Any] = {"dirpath": run.checkpoint("best").parent, "enable_version_counter": False}
    last = _LastCheckpoint(minutes, signals, **place)
    if not module.monitor:
        return [last]
    best: dict[str, Any] = {"monitor": module.monitor[0], "mode": module.monitor[1], "save_on_train_epoch_end": False}
    return [_RunCheckpoint(filename="best", save_weights_only=True, **best, **place), last]
