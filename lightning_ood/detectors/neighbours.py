"""Detectors built on the nearest training rows."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_ood.detectors.base import CHUNK_ROWS, Detector
from lightning_ood.detectors.mahalanobis import Mahalanobis
from lightning_ood.detectors.search import nearest
from lightning_ood.errors import UserError, unknown


def checked_k(k: int) -> int:
    if not isinstance(k, int) or k < 1:
        raise UserError(f"k must be a whole number of at least 1, not {k!r}.")
    return k


class KNN(Detector):
    """The distance to the `k` nearest training rows (Sun et al., 2022). Higher is more unfamiliar.

    All rows are scaled to length one first, and distances are Euclidean. Labels are not used.

    Args:
        k: The number of neighbours. If there are fewer training rows, all are used.
        distance: Take the `mean` of the k distances, as the GNOME paper does, or only the `kth`, as Sun et al. do.

    >>> KNN(k=2).fit([[1, 0], [-5, 0]]).score([[3, 0]]).tolist()
    [1.0]
    """

    _takes_any_precision = True
    bank: Tensor

    def __init__(self, k: int = 10, distance: Literal["mean", "kth"] = "mean") -> None:
        super().__init__()
        if distance not in ("mean", "kth"):
            raise unknown("distance", distance, ["mean", "kth"])
        self.k = checked_k(k)
        self.distance = distance

    def learn(self, features: Tensor, labels: Tensor) -> None:
        width = self._direction(features[:1]).shape[1]
        bank = features.new_empty(len(features), width, dtype=torch.promote_types(features.dtype, torch.float32))
        for rows, place in zip(features.split(CHUNK_ROWS), bank.split(CHUNK_ROWS), strict=True):
            place.copy_(self._direction(rows))
        self.register_buffer("bank", bank)

    def compute(self, features: Tensor) -> Tensor:
        distances, _ = nearest(self._direction(features), self.bank, min(self.k, len(self.bank)))
        return distances.mean(1) if self.distance == "mean" else distances[:, -1]

    def _direction(self, rows: Tensor) -> Tensor:
        return normalize(rows.double())


class WhitenedKNN(KNN):
    """`KNN` on whitened features, which stretches the directions that tell classes apart. Higher is more unfamiliar.

    Each row z is scaled to length one and mapped to Σ^(−1/2) (z − m). Σ is the shared covariance of `Mahalanobis`, and
    m is the mean of the class means. The score is the mean distance to the `k` nearest training rows in that space.

    `KNN` compares directions only. So the score says whether a row points towards a known class, and ignores how far
    out it lies, which for familiar texts depends on their length and wording.

    Args:
        k: The number of neighbours. If there are fewer training rows, all are used.
        shrinkage: The shrinkage of Σ, as in `Mahalanobis`.
    """

    _takes_any_precision = True

    def __init__(self, k: int = 3, shrinkage: float = 0.1) -> None:
        super().__init__(k)
        self.metric = Mahalanobis(shrinkage, unit_length=True)

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.metric.learn(features, labels)
        super().learn(features, labels)

    def _direction(self, rows: Tensor) -> Tensor:
        return normalize(self.metric._whitened(rows))


class LOF(Detector):
    """The local outlier factor (Breunig et al., 2000). Higher is more unfamiliar.

    The score is the mean density around a row's `k` nearest training rows, divided by the density around the row
    itself. It is about 1 for a familiar row. It equals minus `score_samples` of scikit-learn's
    `LocalOutlierFactor(novelty=True)`. The features are not scaled, and labels are not used.

    If a training row has more than `k` copies, the density around it would be infinite. All copies then count once.

    Args:
        k: The number of neighbours. It is lowered to the number of training rows minus one, if that is less.
    """

    _takes_any_precision = True
    bank: Tensor
    radius: Tensor
    density: Tensor

    def __init__(self, k: int = 20) -> None:
        super().__init__()
        self.k = checked_k(k)

    def learn(self, features: Tensor, labels: Tensor) -> None:
        if len(features) < 2:
            raise UserError("LOF needs at least two training rows.")
        self.register_buffer("bank", features.to(torch.promote_types(features.dtype, torch.float32), copy=True))
        # The nearest row is the row itself, or a copy that can stand for it.
        distances, rows = (found[:, 1:] for found in nearest(self.bank, self.bank, self._neighbours + 1))
        if not distances[:, -1].all() and 1 < len(distinct := self.bank.unique(dim=0)) < len(self.bank):
            self.learn(distinct, labels)
            return
        self.register_buffer("radius", distances[:, -1].clone())
        self.register_buffer("density", self._density(distances, rows))

    def compute(self, features: Tensor) -> Tensor:
        distances, rows = nearest(features, self.bank, self._neighbours)
        return self.density[rows].mean(1) / self._density(distances, rows)

    @property
    def _neighbours(self) -> int:
        return min(self.k, len(self.bank) - 1)

    def _density(self, distances: Tensor, rows: Tensor) -> Tensor:
        return 1 / (distances.maximum(self.radius[rows]).mean(1) + 1e-10)  # The constant keeps copies finite.


class FLatS(Detector):
    """A likelihood ratio from nearest neighbours (Lin and Gu, 2023). Higher is more unfamiliar.

    The score is KNN(z; training rows) − weight · KNN(z; background rows), each the distance to the k-th nearest row at
    length one. `fit` needs the `background`: the features of general texts, which are Wikipedia's in the paper.

    Args:
        k: Which neighbour is measured. The authors' code takes the first.
        weight: α in the paper.
    """

    needs = ("background",)

    def __init__(self, k: int = 1, weight: float = 0.5) -> None:
        super().__init__()
        self.weight = weight
        self.inside, self.outside = KNN(k, "kth"), KNN(k, "kth")

    def learn(self, features: Tensor, labels: Tensor, background: Tensor) -> None:  # type: ignore[override]
        self.inside.learn(features, labels)
        self.outside.learn(background, labels)

    def compute(self, features: Tensor) -> Tensor:
        return self.inside.compute(features) - self.weight * self.outside.compute(features)
