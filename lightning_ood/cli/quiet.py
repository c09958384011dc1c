"""Keeping the libraries' chatter out of a command's output."""

import logging
import warnings

from jsonargparse._deprecated import JsonargparseDeprecationWarning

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
