"""What a continued run needs beyond Lightning's checkpoint, to go on as if it had never stopped."""

import random
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_ood.modules.base import placement_of

_KEY = "continuity"


class Continuity(Callback):
    """Keeps each rank's random state, a decision to stop early, and the row that Lightning logs after a checkpoint."""

    def __init__(self) -> None:
        self._random: list[dict[str, Any]] = []

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        placement, latest = placement_of(trainer), trainer.callback_metrics
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        logged = every and trainer.global_step % every == 0
        row = {"epoch": trainer.current_epoch + 1, "train/loss": float(latest.get("train/loss", 0))}
        checkpoint.setdefault("lightning_ood", {})[_KEY] = {
            "random": placement.gather(_random_state(placement.device)),
            "stopped": trainer.should_stop,
            "row": row if logged and "train/loss" in latest else {},
        }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["lightning_ood"][_KEY]
        self._random, trainer.should_stop = saved["random"], saved["stopped"]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        """Not earlier, since setting up draws random numbers too. With more ranks than before, they take turns."""
        if self._random:
            _restore(self._random[trainer.global_rank % len(self._random)], pl_module.device)
            self._random = []


def latest_row(checkpoint: dict[str, Any]) -> dict[str, float]:
    """What is logged for the checkpoint's own step, if anything. A kill may have come in between."""
    return dict(checkpoint["lightning_ood"][_KEY]["row"])


def _random_state(device: torch.device) -> dict[str, Any]:
    """In tensors and built-in types, which load with `weights_only`."""
    numpy: Any = np.random.get_state()
    state = {"python": random.getstate(), "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:])}
    own = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return state | own | {"cpu": torch.get_rng_state()}


def _restore(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
