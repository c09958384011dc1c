"""Users' arrays as checked tensors."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_ood.errors import UserError

Array = Tensor | ArrayLike


def finite_tensor(values: Array, what: str, ndim: int) -> Tensor:
    """`values` as a tensor without gradient, in their own precision (float64 for Python numbers)."""
    if isinstance(values, Tensor):
        tensor = values.detach()
    else:
        try:
            # torch shares the memory of an array only if that is contiguous and writable.
            tensor = torch.from_numpy(np.require(values, requirements=["C", "W"]))
        except (TypeError, ValueError) as error:
            raise UserError(f"The {what} must be an array of numbers: {error}") from error
    if tensor.ndim != ndim:
        raise UserError(f"The {what} must have {ndim} dimension(s), one row a text, not shape {tuple(tensor.shape)}.")
    if not tensor.isfinite().all():
        row = int((~tensor.isfinite()).nonzero()[0, 0])
        raise UserError(f"Row {row} of the {what} holds NaN or infinity. Every value must be finite.")
    return tensor
