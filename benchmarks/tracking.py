"""What do tracking and probing add to an epoch? Times both inside one real `fit` of SST-2, on an idle machine.

Further arguments go to `fit`. The run stops after its first epoch, with nothing cached.
"""

import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest.mock import patch

from pytorch_lightning import Callback

from lightning_ood.callbacks import OODTracker
from lightning_ood.callbacks.probing import Prober
from lightning_ood.cli import main as lightning

seconds: dict[str, list[float]] = defaultdict(list)


class _TimedError(Exception):
    """The epoch is over."""


class EpochTimer(Callback):
    """Times the steps and the validation, and not the checkpoints. Its hooks come after those of the rounds."""

    def on_train_epoch_start(self, *args: Any) -> None:
        self._start = time.perf_counter()

    def on_validation_end(self, *args: Any) -> None:
        seconds["epoch"].append(time.perf_counter() - self._start)

    def on_train_epoch_end(self, *args: Any) -> None:
        raise _TimedError


def _timed(name: str, measure: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        metrics = measure(*args)
        seconds[name].append(time.perf_counter() - start)
        return metrics

    return timed


def main() -> int:
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, LIGHTNING_OOD_CACHE=folder),
        patch.object(OODTracker, "measure", _timed("tracking", OODTracker.measure)),
        patch.object(Prober, "measure", _timed("probing", Prober.measure)),
        suppress(_TimedError),
    ):
        own = [f"--run_dir={folder}/run", "--trainer.logger=false", f"--trainer.callbacks+={__name__}.EpochTimer"]
        return lightning(["fit", "--config=sst2", *own, *sys.argv[1:]])
    [epoch] = seconds["epoch"]
    before, after = (sum(pair) for pair in zip(seconds["tracking"], seconds["probing"], strict=True))
    print(
        f"\nThe epoch: {epoch:.0f} s. Tracking: {seconds['tracking'][1]:.0f} s. Probing: {seconds['probing'][1]:.0f} s."
    )
    spread = (after + before / 5) / epoch
    print(f"They add {after / epoch:.1%}, or {spread:.1%} with the round before training spread over five epochs.")
    return int(spread > 0.3)


if __name__ == "__main__":
    raise SystemExit(main())
