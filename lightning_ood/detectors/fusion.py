"""One score from several."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from lightning_ood.detectors.base import Detector
from lightning_ood.errors import UserError, unknown


class Fusion(Detector):
    """Puts the scores of several detectors on a common scale, and combines them. Higher is more unfamiliar.

    Its input has a row for each text and a column for each detector. Fit it on the scores of in-distribution texts
    that those detectors were not fitted on. With the defaults, and the Mahalanobis distances on pre-trained and on
    fine-tuned features as its two columns, it is GNOME (Chen et al., 2023).

    Args:
        aggregate: Take the `mean` of the scaled scores, or their `max`.
        normalise: How each column is scaled. `z_score` subtracts its mean and divides by its standard deviation, which
            is computed with n and not n − 1. `min_max` maps its lowest and highest fitted scores to 0 and 1, and does
            not clip later ones. `none` leaves the scores as they are.
        weights: A weight for each column, only for `mean`. They need not sum to one.

    >>> Fusion().fit([[0, 100], [2, 300]]).score([[4, 300]]).tolist()
    [2.0]
    """

    offset: Tensor
    scale: Tensor

    def __init__(
        self,
        aggregate: Literal["mean", "max"] = "mean",
        normalise: Literal["z_score", "min_max", "none"] = "z_score",
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if aggregate not in ("mean", "max"):
            raise unknown("aggregate", aggregate, ["mean", "max"])
        if normalise not in ("z_score", "min_max", "none"):
            raise unknown("normalisation", normalise, ["z_score", "min_max", "none"])
        if weights is not None and (aggregate != "mean" or not sum(weights) > 0 or min(weights) < 0):
            raise UserError("Weights need `aggregate: mean`, none may be negative, and one must be above 0.")
        self.aggregate = aggregate
        self.normalise = normalise
        self.weights = weights

    def check_parts(self, count: int) -> None:
        if self.weights is not None and len(self.weights) != count:
            raise UserError(f"A fusion of {count} scores needs {count} weights, not {len(self.weights)}.")

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.check_parts(features.shape[1])
        if self.normalise == "z_score":
            offset, scale = features.mean(0), features.std(0, correction=0)
        elif self.normalise == "min_max":
            offset, scale = features.amin(0), features.amax(0) - features.amin(0)
        else:
            offset, scale = torch.zeros_like(features[0]), torch.ones_like(features[0])
        self.register_buffer("offset", offset)
        self.register_buffer("scale", scale.clamp_min(1e-12))

    def compute(self, features: Tensor) -> Tensor:
        terms = self.terms(features)
        return terms.amax(1) if self.aggregate == "max" else terms.mean(1)

    def terms(self, scores: Tensor) -> Tensor:
        """Return the scaled and weighted scores, whose mean or maximum is the fused score."""
        scaled = (scores - self.offset) / self.scale
        if self.weights is None:
            return scaled
        return scaled * scaled.new_tensor(self.weights) * (len(self.weights) / sum(self.weights))
