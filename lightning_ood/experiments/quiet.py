"""For a Trainer that the user never sees."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning.utilities.warnings import PossibleUserWarning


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
