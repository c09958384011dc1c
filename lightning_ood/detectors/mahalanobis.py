"""Mahalanobis distance to the nearest class, alone or set against the distance to all of them."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_ood.detectors.base import CHUNK_ROWS, Detector
from lightning_ood.errors import UserError

_STRIP = 192


class Mahalanobis(Detector):
    """The squared Mahalanobis distance to the nearest class mean (Lee et al., 2018). Higher is more unfamiliar.

    For a row z, the score is the minimum over classes c of (z − μ_c)ᵀ Σ⁻¹ (z − μ_c), where μ_c is the class's mean.

    All classes share one covariance, Σ = (1 − α)·S + α·(tr S / d)·I. Here d is the number of features, and S is the
    scatter of the training rows around their class means, divided by the number of rows. If no class has any spread,
    Σ = I.

    Args:
        shrinkage: α, from 0 to 1. The GNOME paper prints the formula with 0, but its code and tables use 0.1. At 0, S
            can be singular, and its pseudo-inverse is used.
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
        return self._to_nearest(self._whitened(features))

    def _to_nearest(self, whitened: Tensor) -> Tensor:
        nearest = (self.means.square().sum(1) - 2 * (whitened @ self.means.T)).argmin(1)
        return (whitened - self.means[nearest]).square().sum(1)

    def _whitened(self, rows: Tensor) -> Tensor:
        """In coordinates where Σ = I, around the mean of the class means."""
        return (self._scaled(rows) - self.centre) @ self.whitening

    def _scaled(self, rows: Tensor) -> Tensor:
        return normalize(rows.double()) if self.unit_length else rows.double()


class MahalanobisRatio(Mahalanobis):
    """Compares the distance to the nearest class with the distance to the middle of all classes.

    The score is log(1 + d) − power · log(1 + r), which is higher for more unfamiliar input. Rows are scaled to length
    one first. d is the score of `Mahalanobis`, and r is the same squared distance to the mean of the class means. This
    detector is the package's own, and comes from no paper.

    Where the classes lie far apart, d / r is small for a familiar row, and near 1 for a row between the classes. Where
    they overlap, d ≈ r for every row, so the score ranks by plain distance. One formula therefore suits both many
    narrow classes and a few broad ones.

    Args:
        power: At least 0 and below 1. At 0, rows are ranked as by `Mahalanobis(unit_length=True)`.
        shrinkage: The shrinkage of the covariance, as in `Mahalanobis`.
    """

    def __init__(self, power: float = 0.8, shrinkage: float = 0.1) -> None:
        super().__init__(shrinkage, unit_length=True)
        if not 0 <= power < 1:
            raise UserError(f"The power must be at least 0 and below 1, not {power}.")
        self.power = power

    def compute(self, features: Tensor) -> Tensor:
        whitened = self._whitened(features)
        return self._to_nearest(whitened).log1p() - self.power * whitened.square().sum(1).log1p()


class RelativeMahalanobis(Detector):
    """The relative Mahalanobis distance (Ren et al., 2021). Higher is more unfamiliar.

    The score is that of `Mahalanobis` fitted with the classes, minus that of `Mahalanobis` fitted with all rows as one
    class. Directions in which the classes do not differ cancel out, so noise in them cannot hide a new class that is
    close to the known ones. It needs at least two classes: with one, every score is 0.

    Args:
        shrinkage: The shrinkage of both covariances, as in `Mahalanobis`. Ren et al. use none.
        unit_length: Scale each row to length one first.

    >>> RelativeMahalanobis().fit([[-4], [-2], [2], [4]], ["a", "a", "b", "b"]).score([[0]]).tolist()
    [9.0]
    """

    _takes_any_precision = True

    def __init__(self, shrinkage: float = 0.1, unit_length: bool = False) -> None:
        super().__init__()
        self.classes = Mahalanobis(shrinkage, unit_length)
        self.background = Mahalanobis(shrinkage, unit_length)

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.classes.learn(features, labels)
        self.background.learn(features, torch.zeros_like(labels))

    def compute(self, features: Tensor) -> Tensor:
        return self.classes.compute(features) - self.background.compute(features)
