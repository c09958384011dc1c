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
        reject_style: Also reject a familiar request in an unfamiliar style. With false, `auto` judges the request
            alone, which needs your own data with at least two classes.
        exact: Hold rows out for calibration however few there are, so that the guarantee is `exact`.
        alpha: The false-alarm rate at which the run reports on its guard. Each prediction chooses its own.
    """

    detector: str | dict[str, Any] | None = DEFAULT_DETECTOR
    store_texts: bool = False
    alpha: float = 0.05
    reject_style: bool = True
    exact: bool = False

    def uses_kernel(self, classes: int, classifier_given: bool) -> bool:
        """Return whether the guard is the default one for a user's own data, which has a kernel head."""
        return self.detector == DEFAULT_DETECTOR and not self.reject_style and classes > 1 and not classifier_given
