"""Detectors built on the nearest training rows."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_ood.detectors.base import CHUNK_ROWS, Detector
from lightning_ood.errors import UserError, unknown

_BLOCK_CELLS = 2**20


def nearest(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Euclidean distances (float64, ascending) and row numbers of each query's `k` nearest rows of `bank`.

    The search is in float64, because fine-tuning can collapse a class until float32 no longer ranks its rows. The
    neighbours are then measured directly, since the expanded square loses the digits of small distances. Both go a
    block at a time, so the memory that they take does not grow with the bank.
    """
    if torch.compiler.is_exporting():
        return _measured(queries, bank, _closest(queries, bank, k)[1])
    found = []
    for block in queries.split(CHUNK_ROWS):
        block = block.double()
        keys, rows = _closest(block, bank[:CHUNK_ROWS], k)
        for start in range(CHUNK_ROWS, len(bank), CHUNK_ROWS):
            more_keys, more_rows = _closest(block, bank[start : start + CHUNK_ROWS], k)
            keys, rows = torch.cat([keys, more_keys], 1), torch.cat([rows, more_rows + start], 1)
            keys, kept = keys.topk(min(k, keys.shape[1]), largest=False, sorted=False)
            rows = rows.gather(1, kept)
        size = max(1, _BLOCK_CELLS // (k * bank.shape[1]))
        found += [_measured(part, bank, near) for part, near in zip(block.split(size), rows.split(size), strict=True)]
    distances, rows = map(torch.cat, zip(*found, strict=True))
    return distances, rows


def _closest(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The squared distances, less the query's own square, and the numbers of up to `k` rows."""
    searched = bank.double()
    keys = torch.addmm(searched.square().sum(1), queries, searched.T, alpha=-2)
    smallest, rows = keys.topk(min(k, len(bank)), largest=False, sorted=False)
    return smallest, rows


def _measured(queries: Tensor, bank: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    distances, order = bank[rows].double().sub_(queries[:, None]).norm(dim=2).sort(dim=1)
    return distances, rows.gather(1, order)


def _checked(k: int) -> int:
    if not isinstance(k, int) or k < 1:
        raise UserError(f"k must be a whole number of at least 1, not {k!r}.")
    return k


class KNN(Detector):
    """Euclidean distance to the `k` nearest training rows, all scaled to length one first. Sun et al. (2022).

    Args:
        k: How many neighbours. All training rows are used if there are fewer.
        distance: `mean` of the k distances, as in the GNOME paper, or the `kth` alone, as in Sun et al.

    >>> KNN(k=2).fit([[1, 0], [-5, 0]]).score([[3, 0]]).tolist()
    [1.0]
    """

    _takes_any_precision = True
    bank: Tensor

    def __init__(self, k: int = 10, distance: Literal["mean", "kth"] = "mean") -> None:
        super().__init__()
        if distance not in ("mean", "kth"):
            raise unknown("distance", distance, ["mean", "kth"])
        self.k = _checked(k)
        self.distance = distance

    def learn(self, features: Tensor, labels: Tensor) -> None:
        bank = features.new_empty(features.shape, dtype=torch.promote_types(features.dtype, torch.float32))
        for rows, place in zip(features.split(CHUNK_ROWS), bank.split(CHUNK_ROWS), strict=True):
            place.copy_(normalize(rows.double()))
        self.register_buffer("bank", bank)

    def compute(self, features: Tensor) -> Tensor:
        distances, _ = nearest(normalize(features), self.bank, min(self.k, len(self.bank)))
        return distances.mean(1) if self.distance == "mean" else distances[:, -1]


class LOF(Detector):
    """The local outlier factor of new rows: their neighbours' density over their own. Breunig et al. (2000).

    It is minus `score_samples` of scikit-learn's `LocalOutlierFactor(novelty=True)`, on unscaled features.

    Args:
        k: How many neighbours. One fewer than the number of training rows is used if that is less.
    """

    _takes_any_precision = True
    bank: Tensor
    radius: Tensor
    density: Tensor

    def __init__(self, k: int = 20) -> None:
        super().__init__()
        self.k = _checked(k)

    def learn(self, features: Tensor, labels: Tensor) -> None:
        if len(features) < 2:
            raise UserError("LOF needs at least two training rows.")
        self.register_buffer("bank", features.to(torch.promote_types(features.dtype, torch.float32), copy=True))
        # The nearest row is the row itself, or a copy that can stand for it.
        distances, rows = (found[:, 1:] for found in nearest(self.bank, self.bank, self._neighbours + 1))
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
