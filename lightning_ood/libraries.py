"""Adjustments to Lightning, jsonargparse and torch, with the uses of their internals that have no public form."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import WandbLogger
from pytorch_lightning.utilities.warnings import PossibleUserWarning

# Advice from Lightning that does not apply: batches hold only strings, metrics are gathered before they are logged,
# and the arguments are rewritten on purpose.
_SILENCED = (
    ".*does not have many workers",
    ".*It is recommended to use `self.log\\(.*sync_dist=True",
    ".*LightningCLI's args parameter",
    ".*There is a wandb run already in progress",
    ".*Checkpoint directory .* exists and is not empty",
    ".*You're resuming from a checkpoint that ended before the epoch ended",
    ".*Be aware that when using `ckpt_path`",
    ".*is smaller than the logging interval",
    ".*LeafSpec",
    ".*The `srun` command is available",
)
# Lightning's advertisements, and lines that a user of our commands cannot act on.
_SILENCED_LINES = re.compile("Tip:|^TPU available: False|has Tensor Cores")
# Each of these packages sends the messages of all four to its own logger when it is imported. The last import wins.
_LIGHTNING_PACKAGES = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")


def _other_lightnings_callback() -> Any:
    """The package `lightning` holds a second copy of every class, and its Trainer takes only its own callbacks."""
    try:
        return import_module("lightning.pytorch").Callback
    except Exception:  # It is optional, so a broken installation must not stop us.
        return object


class CallbackOfEitherLightning(Callback, _other_lightnings_callback()):  # type: ignore[misc]
    """A callback for the Trainer of `pytorch_lightning`, and for that of `lightning.pytorch` if it is installed."""


def quieten_libraries() -> None:
    """Silence the warnings and tips that do not apply to our commands, for the rest of the process."""
    for message in _SILENCED:
        warnings.filterwarnings("ignore", message=message)
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")  # They are about LightningCLI's own calls.
    for package in _LIGHTNING_PACKAGES:
        logging.getLogger(f"{package}.utilities.rank_zero").addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return not _SILENCED_LINES.search(str(record.msg))


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's informational messages and advice within the block."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LIGHTNING_PACKAGES)}
    for logger in levels:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=PossibleUserWarning):
            warnings.filterwarnings("ignore", message=".*LeafSpec")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


class IgnoresCheckpointSettings:
    """Keeps a `LightningCLI` from letting a checkpoint's settings silently override the config and the command line."""

    def _parse_ckpt_path(self) -> None:
        pass


def wandb_arguments(logger: WandbLogger) -> tuple[dict[str, Any], bool]:
    """Return the logger's arguments for `wandb.init`, to be changed in place, and whether it has `offline=True`."""
    return logger._wandb_init, logger._offline


def skip_training(trainer: Trainer) -> None:
    """Make `trainer.fit` go straight to its end. `Trainer.max_epochs` has no setter."""
    trainer.fit_loop.max_epochs = 0


def batches_done_in_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]


def batches_started_in_run(trainer: Trainer) -> int:
    return trainer.fit_loop.total_batch_idx + 1


def compiler_failure(error: Exception) -> BaseException | None:
    """Return the compiler's own exception if `error` is a failure of `torch.compile`, Triton's included."""
    from torch._dynamo.exc import ShortenTraceback

    return getattr(error, "inner_exception", error) if isinstance(error, ShortenTraceback) else None
