"""Training losses: cross-entropy, alone or with a contrastive term (Zhou et al., 2021)."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from lightning_ood.errors import UserError

__all__ = ["CrossEntropy", "Loss", "Margin", "SupervisedContrastive"]


class Loss(nn.Module, ABC):
    """The whole training loss of one global batch, however many devices share that batch."""

    @property
    def name(self) -> str:
        """What `results.json` gives as the run's `variant`."""
        return type(self).__name__

    @abstractmethod
    def forward(self, logits: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """A scalar, from `logits` (rows, classes), `last_cls` features (rows, width) and class numbers (rows)."""


class CrossEntropy(Loss):
    """Mean cross-entropy."""

    name = "ce"

    def forward(self, logits: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits, labels)


def _pairs(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Masks of the pairs of different rows with the same label, and with another."""
    same = labels[:, None] == labels
    return same.clone().fill_diagonal_(False), ~same


def _row_means(values: Tensor, mask: Tensor) -> Tensor:
    """Each row's mean over `mask`, which is 0 where the mask is empty."""
    return (values * mask).sum(1) / mask.sum(1).clamp_min(1)


class SupervisedContrastive(Loss):
    """Cross-entropy plus `weight` times the supervised contrastive loss.

    With s the cosine similarity over `temperature`, row i adds logsumexp over a ≠ i of s_ia, minus the mean s_ij of
    the other rows j with its label. A row without such a partner adds 0, and still counts in the mean over rows.

    Args:
        weight: λ, the weight of the contrastive term.
        temperature: Divides the similarities.
    """

    name = "scl"

    def __init__(self, weight: float = 2.0, temperature: float = 0.3) -> None:
        super().__init__()
        if not temperature > 0:
            raise UserError(f"The temperature must be above 0, not {temperature}.")
        self.weight = weight
        self.temperature = temperature

    def forward(self, logits: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        positive, negative = _pairs(labels)
        unit = normalize(features)
        similarity = unit @ unit.T / self.temperature
        # A finite floor, since minus infinity would give a batch of one a NaN gradient.
        others = similarity.masked_fill(~(positive | negative), torch.finfo(similarity.dtype).min)
        contrast = _row_means(others.logsumexp(1, keepdim=True) - similarity, positive).mean()
        return cross_entropy(logits, labels) + self.weight * contrast


class Margin(Loss):
    """Cross-entropy plus `weight` times the margin-based contrastive loss.

    With D the squared distance over the width, and ξ the largest D between two rows of one label, row i adds its mean
    D to rows of its label and its mean max(0, ξ − D) to the others. Gradient flows through ξ.

    Args:
        weight: λ, the weight of the contrastive term.
    """

    name = "margin"

    def __init__(self, weight: float = 2.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, logits: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        positive, negative = _pairs(labels)
        distance = (features[:, None] - features).square().mean(2)
        margin = (distance * positive).max()
        contrast = (_row_means(distance, positive) + _row_means((margin - distance).relu(), negative)).mean()
        return cross_entropy(logits, labels) + self.weight * contrast


LOSSES: dict[str, type[Loss]] = {"ce": CrossEntropy, "scl": SupervisedContrastive, "margin": Margin}
