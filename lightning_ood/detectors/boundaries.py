"""A ball around each class."""

import torch
from torch import Tensor

from lightning_ood.detectors.base import Detector
from lightning_ood.errors import UserError


class ADB(Detector):
    """Adaptive decision boundaries (Zhang et al., 2021). A row outside every class's ball scores above 0.

    The score is the minimum over classes c of ‖z − μ_c‖ − Δ_c, where μ_c is the class's mean. The paper learns the
    radius Δ_c by gradient descent on the mean of |‖z − μ_c‖ − Δ_c| over the class's training rows. The minimum of that
    loss is their median distance, which is taken here. Half of the training rows then score above 0. The authors' code
    rejects fewer, as it learns with dropout on and stops early. So choose a threshold on held-out rows.

    Args:
        quantile: The share of a class's training rows that its ball holds. Another than 0.5 is the minimum of the same
            loss with that weight on the rows outside.

    >>> ADB().fit([[0], [1], [5]]).score([[2], [7]]).tolist()
    [-2.0, 3.0]
    """

    means: Tensor
    radii: Tensor

    def __init__(self, quantile: float = 0.5) -> None:
        super().__init__()
        if not 0 <= quantile <= 1:
            raise UserError(f"The quantile must lie between 0 and 1, not {quantile}.")
        self.quantile = quantile

    def learn(self, features: Tensor, labels: Tensor) -> None:
        classes = features[labels.argsort()].split(labels.bincount().tolist())
        self.register_buffer("means", torch.stack([rows.mean(0) for rows in classes]))
        radii = [(rows - rows.mean(0)).norm(dim=1).quantile(self.quantile) for rows in classes]
        self.register_buffer("radii", torch.stack(radii))

    def compute(self, features: Tensor) -> Tensor:
        centre = self.means.mean(0)
        rows, means = features - centre, self.means - centre
        squares = rows.square().sum(1, keepdim=True) - 2 * (rows @ means.T) + means.square().sum(1)
        return (squares.clamp_min(0).sqrt() - self.radii).amin(1)
