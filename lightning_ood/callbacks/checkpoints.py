"""A run's two checkpoints, written whole and found again wherever the run has moved."""

from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lightning_ood.files import replacing
from lightning_ood.modules.base import BaseModule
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


def run_checkpoints(run: Run, module: BaseModule) -> list[ModelCheckpoint]:
    """Two callbacks, because `save_last` beside a monitor writes only when the metric improves."""
    place: dict[str, Any] = {"dirpath": run.checkpoint("best").parent, "enable_version_counter": False}
    last = _RunCheckpoint(filename="last", save_on_train_epoch_end=True, **place)
    if not module.monitor:
        return [last]
    best: dict[str, Any] = {"monitor": module.monitor[0], "mode": module.monitor[1], "save_on_train_epoch_end": False}
    return [_RunCheckpoint(filename="best", save_weights_only=True, **best, **place), last]
