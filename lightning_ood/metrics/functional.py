"""OOD metrics from raw scores, which are higher for more unfamiliar texts.

Each takes the scores of in-distribution (ID) texts, then those of OOD texts, and returns a fraction. They only
compare scores, in float64: squashing them first, as torchmetrics' `BinaryAUROC` does, turns large distances into ties.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_ood.errors import UserError
from lightning_ood.tensors import Array, finite_tensor


def _sorted(id_scores: Array, ood_scores: Array) -> tuple[Tensor, Tensor]:
    def check(scores: Array, what: str) -> Tensor:
        tensor = finite_tensor(scores, what, ndim=1)
        if not len(tensor):
            raise UserError(f"There are no {what}. A metric needs at least one ID and one OOD score.")
        return tensor.cpu().double().sort().values

    return check(id_scores, "ID scores"), check(ood_scores, "OOD scores")


def _mirrored(id_scores: Array, ood_scores: Array) -> tuple[Tensor, Tensor]:
    """The same question with the two sides swapped."""
    inside, outside = _sorted(id_scores, ood_scores)
    return -outside, -inside


def auroc(id_scores: Array, ood_scores: Array) -> float:
    """The chance that an OOD text scores above an ID text, a tie counting one half.

    >>> auroc([1, 2, 3, 4], [4, 5])
    0.9375
    """
    inside, outside = _sorted(id_scores, ood_scores)
    doubled_wins = torch.searchsorted(inside, outside) + torch.searchsorted(inside, outside, right=True)
    return int(doubled_wins.sum()) / (2 * len(inside) * len(outside))


def far95(id_scores: Array, ood_scores: Array) -> float:
    """The share of OOD texts accepted when 95% of ID texts are: the GNOME paper's measure.

    The threshold is the ⌈0.95n⌉-th smallest of the n ID scores. A tie is accepted, so a constant score gives 1.

    >>> far95(range(1, 21), [5, 19, 19.5, 30])
    0.5
    """
    inside, outside = _sorted(id_scores, ood_scores)
    rank = -(-95 * len(inside) // 100)
    return int((outside <= inside[rank - 1]).sum()) / len(outside)


def frr95(id_scores: Array, ood_scores: Array) -> float:
    """The share of ID texts rejected when 95% of OOD texts are: what OpenOOD calls FPR95. A tie is rejected."""
    return far95(*_mirrored(id_scores, ood_scores))


def aupr_out(id_scores: Array, ood_scores: Array) -> float:
    """Average precision with OOD as the positive class, without interpolation."""
    inside, outside = _sorted(id_scores, ood_scores)
    hits = (len(outside) - torch.searchsorted(outside, outside)).double()
    false_alarms = len(inside) - torch.searchsorted(inside, outside)
    return float((hits / (hits + false_alarms)).mean())


def aupr_in(id_scores: Array, ood_scores: Array) -> float:
    """Average precision with ID as the positive class, without interpolation."""
    return aupr_out(*_mirrored(id_scores, ood_scores))


OOD_METRICS: dict[str, Callable[[Array, Array], float]] = {
    metric.__name__: metric for metric in (auroc, far95, frr95, aupr_in, aupr_out)
}
