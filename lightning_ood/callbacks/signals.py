"""Signals that ask a training run to stop, held back until it has saved."""

import signal
import threading

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities.exceptions import SIGTERMException

from lightning_ood import slurm

_PATIENCE = 60  # The seconds that a requeue waits for a checkpoint.


def held_signals() -> list[int]:
    return [signal.SIGTERM, *slurm.warning_signals()]


class HeldSignals(Callback):
    """It must be the first callback, since others work for long before training starts.

    Lightning's handlers save and talk to other ranks at the moment of the signal, which may be in the middle of a
    step. These only take note of it. Lightning puts the earlier handlers back when training ends.
    """

    def __init__(self) -> None:
        self.noted: set[int] = set()
        self._timer: threading.Timer | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in held_signals():
                signal.signal(number, self._note)

    def obey(self, signals: set[int]) -> None:
        """Those of all ranks, once the checkpoint is written."""
        self.noted -= signals
        if signal.SIGTERM in signals:
            raise SIGTERMException
        if signals:
            if self._timer:
                self._timer.cancel()
            slurm.requeue()

    def _note(self, number: int, frame: object) -> None:
        self.noted.add(number)
        if number != signal.SIGTERM and self._timer is None:  # A long validation must not cost the job its requeue.
            self._timer = threading.Timer(_PATIENCE, slurm.requeue)
            self._timer.daemon = True
            self._timer.start()
