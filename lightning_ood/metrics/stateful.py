"""The OOD metrics as torchmetrics classes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_ood.errors import UserError
from lightning_ood.metrics import functional
from lightning_ood.tensors import Array, finite_tensor


class _OODMetric(Metric):
    """Collects raw scores over batches and processes, and applies a function to them all."""

    is_differentiable = False
    full_state_update = False
    function: Callable[[Array, Array], float]
    rows: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("rows", default=[], dist_reduce_fx="cat")
        self.set_dtype(torch.float64)  # A process that saw nothing contributes an empty tensor of this type.

    def update(self, scores: Array, is_ood: Array) -> None:
        """Add a batch of scores, with `is_ood` true or 1 for each OOD text and false or 0 for each ID text."""
        values, flags = finite_tensor(scores, "scores", 1), finite_tensor(is_ood, "is_ood flags", 1)
        if values.shape != flags.shape or not ((flags == 0) | (flags == 1)).all():
            raise UserError("`is_ood` must hold one 0 or 1 for each score.")
        self.rows.append(torch.stack([part.to(self.device, torch.float64) for part in (values, flags)], 1).flatten())

    def compute(self) -> Tensor:
        """Return the metric. It is NaN until both ID and OOD texts have been seen, which one batch often lacks."""
        rows = dim_zero_cat(self.rows) if len(self.rows) else torch.empty(0)
        scores, flags = rows.view(-1, 2).unbind(1)
        inside, outside = scores[flags == 0], scores[flags == 1]
        value = self.function(inside, outside) if len(inside) and len(outside) else torch.nan
        return torch.tensor(value, dtype=torch.float64, device=self.device)


class AUROC(_OODMetric):
    """`auroc` as a torchmetrics metric, which collects scores over batches and processes. Higher is better.

    The other metric classes have the same methods. Keyword arguments go to `torchmetrics.Metric`.

    >>> metric = AUROC()
    >>> metric.update([2001, 2002, 2003], is_ood=[0, 0, 1])
    >>> float(metric.compute())
    1.0
    """

    higher_is_better = True
    function = staticmethod(functional.auroc)


class FAR95(_OODMetric):
    """`far95` as a torchmetrics metric, used like `AUROC`. Lower is better."""

    higher_is_better = False
    function = staticmethod(functional.far95)


class FRR95(_OODMetric):
    """`frr95` as a torchmetrics metric, used like `AUROC`. Lower is better."""

    higher_is_better = False
    function = staticmethod(functional.frr95)


class AUPRIn(_OODMetric):
    """`aupr_in` as a torchmetrics metric, used like `AUROC`. Higher is better."""

    higher_is_better = True
    function = staticmethod(functional.aupr_in)


class AUPROut(_OODMetric):
    """`aupr_out` as a torchmetrics metric, used like `AUROC`. Higher is better."""

    higher_is_better = True
    function = staticmethod(functional.aupr_out)
