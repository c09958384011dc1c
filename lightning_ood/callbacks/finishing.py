"""What the end of every `fit` has to know: which weights count, and how much training stands behind them."""

import math
from abc import ABC, abstractmethod
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_ood.modules.base import BaseModule, placement_of, read_checkpoint
from lightning_ood.report.settings import ReportSettings
from lightning_ood.runs.directory import Run


class Finisher(Callback, ABC):
    """Writes a run's results when `fit` ends.

    Attributes:
        header: What `results.json` says about the run beside what is measured here.
        steps: The optimiser steps that were `planned`, that were `done`, and that were `validated`.
    """

    def __init__(self, run: Run, reporting: ReportSettings) -> None:
        self.run = run
        self.reporting = reporting
        self.header: dict[str, Any] = {}
        self.steps = {"planned": 0, "done": 0, "validated": 0}

    @abstractmethod
    def finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """All ranks share the encoding, and rank 0 alone scores, writes and prints."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.steps["done"] = self.steps["done"] or trainer.global_step
        self.finish(trainer, pl_module)
        placement_of(trainer).wait()

    def state_dict(self) -> dict[str, Any]:
        return self.steps

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.steps = state_dict

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        planned = trainer.estimated_stepping_batches
        self.steps["planned"] = int(planned) if math.isfinite(planned) else 0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.steps["validated"] = trainer.global_step

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.run = placement_of(trainer).gather(self.run)[0]  # Only rank 0 knows which folder it found free.

    def shortfalls(self, trainer: Trainer, module: BaseModule) -> list[str]:
        """Where less training stands behind the results than the settings suggest."""
        steps, planned, validated = (self.steps[key] for key in ("done", "planned", "validated"))
        if not steps:
            return [] if trainer.max_epochs == 0 else ["training stopped before its first step"]
        notes = [f"training stopped after {steps} of {planned} steps"] if steps < planned else []
        if not module.monitor:
            return notes
        if not validated:
            notes.append("no validation chose the final weights")
        elif validated < steps:
            notes.append(
                f"the last {steps - validated} of {steps} steps came after the last validation, and are not used"
            )
        return notes

    def restore_best(self, trainer: Trainer, module: BaseModule) -> float:
        """Load the selected weights, and return the epoch that they are from."""
        best = self.run.checkpoint("best")
        trainer.strategy.barrier()
        if not trainer.strategy.broadcast(best.is_file()):
            trainer.save_checkpoint(best, weights_only=True)
            return module.epochs_done
        checkpoint = read_checkpoint(best)
        module.load_state_dict(checkpoint["state_dict"])
        return cast(float, checkpoint["lightning_ood"]["epochs"])
