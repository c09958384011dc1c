"""The `guard` section of a config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_ood.errors import UserError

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

    def uses_kernel(self, classes: int, classifier_given: bool, out_of_scope: Sequence[str] = ()) -> bool:
        """Return whether the guard is the default one for a user's own data, which has a kernel head.

        Args:
            out_of_scope: The labels of out-of-scope rows. Only that guard can learn from such rows.
        """
        default = self.detector == DEFAULT_DETECTOR and not self.reject_style and not classifier_given
        if out_of_scope and not classes:
            raise UserError(f"Beside {out_of_scope[0]!r}, give rows with another label: the texts to accept.")
        if out_of_scope and not default:
            raise UserError(
                f"Only the default guard learns from out-of-scope rows, such as those labelled {out_of_scope[0]!r}. "
                "Leave out `reject_style`, `detector` and `classifier`, or else leave out those rows and "
                "out_of_scope_label. If that label is a real class, set out_of_scope_label to []."
            )
        return default and (classes > 1 or bool(out_of_scope))
