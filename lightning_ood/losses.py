"""Training losses: cross-entropy, alone or with a contrastive term (Zhou et al., 2021)."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from lightning_ood.errors import UserError
from lightning_ood.heads import COSINE_SCALE

__all__ = ["CrossEntropy", "Loss", "Margin", "SupervisedContrastive"]


class Loss(nn.Module, ABC):
    """The base class of training losses. A loss sees the whole batch, even when several devices share it."""

    @property
    def name(self) -> str:
        """The name that `results.json` gives as the run's `variant`. By default it is the name of the class."""
        return type(self).__name__

    @abstractmethod
    def forward(self, logits: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """Return the whole loss of a batch, as a scalar to minimise.

        Args:
            logits: The classifier's outputs, of shape (rows, classes).
            features: The features of each text's first token (`last_cls`), of shape (rows, width).
            labels: The number of each row's class.
        """


class CrossEntropy(Loss):
    """The mean cross-entropy of the logits. This is the default loss, named `ce` in configs."""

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
    """Cross-entropy plus a supervised contrastive term (Zhou et al., 2021). It is named `scl` in configs.

    The term draws the features of one class together. Let s(i, j) be the cosine similarity of rows i and j, divided by
    `temperature`. Row i contributes the logsumexp of s(i, a) over all other rows a, minus the mean of s(i, j) over the
    other rows j with its label. The term is the mean over all rows. A row that is the only one with its label
    contributes 0, and still counts in that mean.

    Args:
        weight: The weight of the contrastive term, λ.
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
    """Cross-entropy plus a margin-based contrastive term (Zhou et al., 2021). It is named `margin` in configs.

    The term draws the features of one class together, and pushes other classes beyond a margin. Let D be the squared
    distance between two rows, divided by the number of features. The margin ξ is the largest D between two rows with
    the same label, and the gradient flows through it. Each row contributes its mean D to the other rows with its label,
    plus its mean of max(0, ξ − D) to the rows with other labels. The term is the mean over all rows.

    Args:
        weight: The weight of the contrastive term, λ.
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


class CosineMargin(Loss):
    """Cross-entropy that wants a text's cosine to its own class to lead by 0.2 (Wang et al., 2018).

    It is named `prototype` in configs, and reads the logits of a `CosineHead`.
    """

    name = "prototype"

    def forward(self, logits: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        is_own = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
        return cross_entropy(logits - 0.2 * COSINE_SCALE * is_own, labels)


LOSSES: dict[str, type[Loss]] = {"ce": CrossEntropy, "scl": SupervisedContrastive, "margin": Margin}
