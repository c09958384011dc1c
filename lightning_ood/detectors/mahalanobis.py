"""Mahalanobis distance to the nearest class."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_ood.detectors.base import CHUNK_ROWS, Detector
from lightning_ood.errors import UserError

_STRIP = 192


class Mahalanobis(Detector):
    """min over classes c of (z − μ_c)ᵀ Σ⁻¹ (z − μ_c), with no square root. Lee et al. (2018).

    All classes share Σ = (1 − α)·S + α·(tr S / d)·I, where S is the scatter around the class means divided by the
    number of rows. The GNOME paper prints α = 0; its code, and so its tables, use 0.1.

    Args:
        shrinkage: α. At 0, S can be singular and its pseudo-inverse is used. Where no class has any spread, Σ = I.
        unit_length: Scale each row to length one first.

    >>> Mahalanobis(shrinkage=0).fit([[-1], [1], [9], [11]], ["a", "a", "b", "b"]).score([[3], [10]]).tolist()
    [9.0, 0.0]
    """

    _takes_any_precision = True
    centre: Tensor
    whitening: Tensor
    means: Tensor

    def __init__(self, shrinkage: float = 0.1, unit_length: bool = False) -> None:
        super().__init__()
        if not 0 <= shrinkage <= 1:
            raise UserError(f"The shrinkage must lie between 0 and 1, not {shrinkage}.")
        self.shrinkage = shrinkage
        self.unit_length = unit_length

    def learn(self, features: Tensor, labels: Tensor) -> None:
        chunks = list(zip(features.split(CHUNK_ROWS), labels.split(CHUNK_ROWS), strict=True))
        counts, width = labels.bincount(), features.shape[1]
        means = features.new_zeros(len(counts), width, dtype=torch.float64)
        for rows, classes in chunks:
            means.index_add_(0, classes, self._scaled(rows))
        means /= counts[:, None]
        scatter = means.new_zeros(width, width)
        for rows, classes in chunks:
            residuals = means.index_select(0, classes).sub_(self._scaled(rows))
            for start in range(0, width, _STRIP):  # The scatter is symmetric, and `eigh` reads only its lower half.
                strip = slice(start, start + _STRIP)
                scatter[strip, : strip.stop].addmm_(residuals[:, strip].T, residuals[:, : strip.stop])

        variances, axes = torch.linalg.eigh(scatter / len(features))
        variances = variances.lerp(variances.mean(), self.shrinkage)
        epsilon = torch.finfo(torch.float64).eps
        if variances.max() <= (len(features) * epsilon * means.abs().max()) ** 2:  # Only the means' rounding error.
            variances = torch.ones_like(variances)
        kept = variances > variances.max() * width * epsilon
        self.register_buffer("centre", means.mean(0))
        self.register_buffer("whitening", (axes[:, kept] / variances[kept].sqrt()).contiguous())
        self.register_buffer("means", (means - self.centre) @ self.whitening)

    def compute(self, features: Tensor) -> Tensor:
        whitened = (self._scaled(features) - self.centre) @ self.whitening
        nearest = (self.means.square().sum(1) - 2 * (whitened @ self.means.T)).argmin(1)
        return (whitened - self.means[nearest]).square().sum(1)

    def _scaled(self, rows: Tensor) -> Tensor:
        return normalize(rows.double()) if self.unit_length else rows.double()
