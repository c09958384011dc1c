"""The `guard` section of a config."""

from dataclasses import dataclass
from typing import Any

DEFAULT_DETECTOR = "auto"


@dataclass(frozen=True)
class GuardSettings:
    """The guard that a classifier's run writes.

    Args:
        detector: A name, or settings as in `ood.detectors`. With null, no guard is written.
        store_texts: Keep the training texts in the guard, so that it can show the nearest ones.
        alpha: The false-alarm rate at which the run reports on its guard. Each prediction chooses its own.
    """

    detector: str | dict[str, Any] | None = DEFAULT_DETECTOR
    store_texts: bool = False
    alpha: float = 0.05
