"""Adjustments to Lightning, jsonargparse and wandb. Every use of their private names is in this file."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from jsonargparse._deprecated import JsonargparseDeprecationWarning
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


def quieten_libraries() -> None:
    for message in _SILENCED:
        warnings.filterwarnings("ignore", message=message)
    warnings.filterwarnings("ignore", category=JsonargparseDeprecationWarning)
    logging.getLogger("pytorch_lightning.utilities.rank_zero").addFilter(lambda record: "Tip:" not in str(record.msg))


@contextmanager
def quiet_lightning() -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric"))}
    for logger in levels:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=PossibleUserWarning):
            warnings.filterwarnings("ignore", message=".*LeafSpec")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
