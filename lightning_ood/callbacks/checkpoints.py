"""The callbacks that let a run stop and continue: its two checkpoints, its random state, and stop signals."""

import random
import signal
import threading
import time
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.utilities import rank_zero_warn
from pytorch_lightning.utilities.exceptions import SIGTERMException

from lightning_ood import slurm
from lightning_ood.files import link_or_copy
from lightning_ood.libraries import batches_started_in_run
from lightning_ood.modules.base import placement_of
from lightning_ood.runs.directory import Run

_REQUEUE_WAIT_SECONDS = 60  # How long a requeue waits for a checkpoint.


def _deferred_signals() -> list[int]:
    return [signal.SIGTERM, *slurm.warning_signals()]


class DeferredSignals(Callback):
    """Records stop signals, so that the run can save a checkpoint before it acts on them.

    Lightning's own handlers save and talk to other ranks at once, which may be in the middle of a step. Lightning
    restores the earlier handlers when training ends. This must be the first callback, since others take long to start.
    """

    def __init__(self) -> None:
        self.received: set[int] = set()
        self._timer: threading.Timer | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _deferred_signals():
                signal.signal(number, self._record)

    def act_on(self, signals: set[int]) -> None:
        """Stop or requeue for the signals that any rank received. Call it once the checkpoint is written."""
        self.received -= signals
        if signal.SIGTERM in signals:
            raise SIGTERMException
        if signals:
            if self._timer:
                self._timer.cancel()
            slurm.requeue()

    def _record(self, number: int, frame: object) -> None:
        self.received.add(number)
        if number != signal.SIGTERM and self._timer is None:  # A long validation must not cost the job its requeue.
            self._timer = threading.Timer(_REQUEUE_WAIT_SECONDS, slurm.requeue)
            self._timer.daemon = True
            self._timer.start()


# A backup of `best.ckpt` as it was when `last.ckpt` was written. A run that continues from `last.ckpt` needs it if a
# later step has replaced `best.ckpt`, since that step is abandoned.
EARLIER_BEST = "best-before"


class _RunCheckpoint(ModelCheckpoint):
    """Keeps the best score when the run's folder has moved. Lightning's would forget it and overwrite the weights."""

    def __init__(self, run: Run, **settings: Any) -> None:
        super().__init__(dirpath=run.checkpoint("best").parent, enable_version_counter=False, **settings)
        self._run = run

    @property
    def state_key(self) -> str:
        return f"lightning_ood.{self.filename}"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def moved(path: str) -> str:
            return path and str(Path(str(self.dirpath), Path(path).name))

        paths = {key: moved(value) for key, value in state_dict.items() if key.endswith("_model_path")}
        scores = {moved(path): score for path, score in state_dict["best_k_models"].items()}
        super().load_state_dict(state_dict | paths | {"dirpath": self.dirpath, "best_k_models": scores})


class BestCheckpoint(_RunCheckpoint):
    """Writes `best.ckpt`, the weights with the best validation score so far."""

    def __init__(self, run: Run, monitor: str, mode: str) -> None:
        super().__init__(
            run, filename="best", monitor=monitor, mode=mode, save_weights_only=True, save_on_train_epoch_end=False
        )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        best, earlier = self._run.checkpoint("best"), self._run.checkpoint(EARLIER_BEST)
        if backed_up := trainer.is_global_zero and best.is_file() and not earlier.is_file():
            link_or_copy(best, earlier)
        try:
            super().on_validation_end(trainer, pl_module)
        finally:
            if backed_up and best.samefile(earlier):  # It was not replaced.
                earlier.unlink()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._run.checkpoint("best").is_file():  # A score without its weights must not keep others from being saved.
            super().load_state_dict(state_dict)
        elif state_dict["best_model_path"]:
            rank_zero_warn("The best weights up to this step are gone, so the best of the later ones will be selected.")


class LastCheckpoint(_RunCheckpoint):
    """Writes `last.ckpt` after each epoch, every so many minutes, and when the process is told to stop."""

    def __init__(self, run: Run, minutes: float, signals: DeferredSignals) -> None:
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
            due, signals = self._poll_ranks(trainer)
            if due or signals:
                trainer.save_checkpoint(self._run.checkpoint("last"), weights_only=False)
                self._after_saving(trainer, signals)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._after_saving(trainer, self._poll_ranks(trainer)[1])

    def _poll_ranks(self, trainer: Trainer) -> tuple[bool, set[int]]:
        """Return whether a checkpoint is due on any rank, and the signals that any rank received."""
        numbers = _deferred_signals()
        own = [
            time.monotonic() - self._saved_at >= self._seconds,
            *(each in self._signals.received for each in numbers),
        ]
        due, *received = placement_of(trainer).on_any_rank(own)
        return due, set(compress(numbers, received))

    def _after_saving(self, trainer: Trainer, signals: set[int]) -> None:
        if trainer.is_global_zero:
            self._run.checkpoint(EARLIER_BEST).unlink(missing_ok=True)
        self._saved_at = time.monotonic()
        self._signals.act_on(signals)


def _between_steps(trainer: Trainer, batch_idx: int) -> bool:
    """Return whether it is safe to save. A resumed Trainer loses half-accumulated gradients and a due validation."""
    done = batch_idx + 1
    counted = done if trainer.check_val_every_n_epoch else batches_started_in_run(trainer)
    validates = trainer.enable_validation and trainer.val_check_batch and counted % trainer.val_check_batch == 0
    ends = done == trainer.num_training_batches or trainer.global_step == trainer.max_steps or trainer.should_stop
    return done % trainer.accumulate_grad_batches == 0 and not validates and not ends


_CONTINUITY_KEY = "continuity"


class Continuity(Callback):
    """Saves what Lightning's checkpoint lacks: each rank's random state, an early stop, and the step's log row."""

    def __init__(self) -> None:
        self._random: list[dict[str, Any]] = []

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        placement, latest = placement_of(trainer), trainer.callback_metrics
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        logged = every and trainer.global_step % every == 0
        row = {"epoch": trainer.current_epoch + 1, "train/loss": float(latest.get("train/loss", 0))}
        checkpoint.setdefault("lightning_ood", {})[_CONTINUITY_KEY] = {
            "random": placement.gather(_random_state(placement.device)),
            "stopped": trainer.should_stop,
            "row": row if logged and "train/loss" in latest else {},
        }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["lightning_ood"][_CONTINUITY_KEY]
        self._random, trainer.should_stop = saved["random"], saved["stopped"]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        """Restore the random state only now, since setup draws random numbers too. Extra ranks reuse a state."""
        if self._random:
            _restore_random_state(self._random[trainer.global_rank % len(self._random)], pl_module.device)
            self._random = []


def latest_row(checkpoint: dict[str, Any]) -> dict[str, float]:
    """Return the log row of the checkpoint's own step, which a kill may have kept out of `metrics.csv`."""
    return dict(checkpoint["lightning_ood"][_CONTINUITY_KEY]["row"])


def _random_state(device: torch.device) -> dict[str, Any]:
    """Return the generators' states as tensors and built-in types, which load with `weights_only`."""
    numpy: Any = np.random.get_state()
    state = {"python": random.getstate(), "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:])}
    own = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return state | own | {"cpu": torch.get_rng_state()}


def _restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
