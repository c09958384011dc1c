"""How alike two sets of features of the same texts are."""

from torch import Tensor
from torch.linalg import matrix_norm


def linear_cka(first: Tensor, second: Tensor) -> float | None:
    """Linear CKA (Kornblith et al., 2019), with the unbiased HSIC of Song et al. (2012).

    It is 1 for features that differ only by a rotation, a shift and a common scale, and about 0 for unrelated ones,
    to which the plain estimate gives 0.8 or more when texts are fewer than dimensions. It is None with fewer than four
    texts, or if one set is constant.
    """
    if len(first) < 4:
        return None
    x, y = (features.double() - features.double().mean(0) for features in (first, second))
    own = _hsic(x, x), _hsic(y, y)
    return min(_hsic(x, y) / (own[0] * own[1]) ** 0.5, 1.0) if min(own) > 0 else None


def _hsic(x: Tensor, y: Tensor) -> float:
    """Of centred features, times n (n − 3), and without the n × n Gram matrices."""
    n, a, b = len(x), x.square().sum(1), y.square().sum(1)
    return float(matrix_norm(y.T @ x) ** 2 - n / (n - 2) * (a @ b) + a.sum() * b.sum() / ((n - 1) * (n - 2)))
