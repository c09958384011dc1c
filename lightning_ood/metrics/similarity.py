"""How alike two sets of features of the same texts are."""

from torch import Tensor
from torch.linalg import matrix_norm


def linear_cka(first: Tensor, second: Tensor) -> float | None:
    """‖YᵀX‖² / (‖XᵀX‖ ‖YᵀY‖) of centred features, in Frobenius norms (Kornblith et al., 2019).

    It is 1 for features that differ only by a rotation, a shift and a common scale, and None if one set is constant.
    """
    x, y = (features.double() - features.double().mean(0) for features in (first, second))
    scale = float(matrix_norm(x.T @ x) * matrix_norm(y.T @ y))
    return min(float(matrix_norm(y.T @ x)) ** 2 / scale, 1.0) if scale else None
