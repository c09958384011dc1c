"""Users' arrays as checked tensors, tensors too large to hold in memory, and how exactly they multiply."""

import math
import os
import tempfile
import warnings
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_ood.errors import UserError
from lightning_ood.files import cache_dir

Array = Tensor | ArrayLike

_MAPPED_BYTES = 2**28


def finite_tensor(values: Array, what: str, ndim: int) -> Tensor:
    """Return `values` as a tensor without gradient, in their own precision (float64 for Python numbers).

    It shares their memory, which may be a read-only file, so it must not be written to.
    """
    try:
        tensor = values.detach() if isinstance(values, Tensor) else _sharing(np.require(values, requirements=["C"]))
    except (TypeError, ValueError) as error:
        raise UserError(f"The {what} must be an array of numbers: {error}") from error
    if tensor.ndim != ndim:
        raise UserError(f"The {what} must have {ndim} dimension(s), one row a text, not shape {tuple(tensor.shape)}.")
    if not all_finite(tensor):
        rows = tensor.reshape(len(tensor), -1)
        row = int((~(rows.amin(1).isfinite() & rows.amax(1).isfinite())).nonzero()[0, 0])
        raise UserError(f"Row {row} of the {what} holds NaN or infinity. Every value must be finite.")
    return tensor


def _sharing(array: np.ndarray) -> Tensor:
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # That torch has no read-only tensors.
        return torch.from_numpy(array)


def all_finite(tensor: Tensor) -> bool:
    """Check only the minimum and the maximum, since `isfinite` would copy the whole tensor."""
    return not (tensor.is_floating_point() and tensor.numel()) or all(map(math.isfinite, tensor.aminmax()))


def allocate_large_tensor(*shape: int) -> Tensor:
    """Return an empty float32 tensor. A large one is backed by a temporary file, so the system can page it out."""
    if (size := 4 * math.prod(shape)) >= _MAPPED_BYTES and hasattr(os, "posix_fallocate"):
        with suppress(OSError):  # If the disk has no room, the tensor takes memory instead.
            cache_dir().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache_dir()) as file:
                os.posix_fallocate(file.fileno(), 0, size)  # A full disk would otherwise kill the process later.
                return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=shape))
    return torch.empty(shape, dtype=torch.float32)


def product_precision(device: torch.device) -> str:
    """Return how exactly torch multiplies float32 on `device`, in the words of `get_float32_matmul_precision`.

    That function raises an error once anyone has used the settings of torch 2.9, as transformers does for TF32.
    """
    if not hasattr(torch.backends.mkldnn, "matmul"):
        return torch.get_float32_matmul_precision()
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return {"tf32": "high", "bf16": "medium"}.get(backend.matmul.fp32_precision, "highest")
