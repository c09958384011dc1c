"""Training losses: cross-entropy, alone or with a contrastive term."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, softplus

from lightning_ood.errors import UserError
from lightning_ood.heads import COSINE_SCALE

__all__ = ["CrossEntropy", "KNNContrastive", "Loss", "Margin", "SupervisedContrastive"]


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


class KNNContrastive(Loss):
    """Cross-entropy mixed with a contrastive term on nearest neighbours (Zhou et al., 2022). It is `knncl` in configs.

    A queue holds the features of recent batches. Let s(i, j) be the cosine similarity of row i and the queue's entry j,
    divided by `temperature`. Only the `k` most similar entries of i's class are drawn closer, so a class may keep
    several clusters. Each of them, j, contributes −log(exp s(i, j) / (exp s(i, j) + Σ exp s(i, n))), with n over all
    entries of other classes. The term is the mean over a row's j, and then over the rows; a row with no j adds 0.

    The paper fills its queue from a second, slowly moving encoder. Here the encoder itself fills a shorter one.

    Args:
        weight: λ. The loss is λ times the term, plus 1 − λ times the cross-entropy.
        temperature: Divides the similarities.
        k: The number of neighbours.
        queue_size: How many rows are remembered.
    """

    name = "knncl"
    queue: Tensor
    queue_labels: Tensor

    def __init__(self, weight: float = 0.5, temperature: float = 0.3, k: int = 5, queue_size: int = 1024) -> None:
        super().__init__()
        if not (temperature > 0 and 0 <= weight <= 1 and 1 <= k <= queue_size):
            raise UserError("KNNContrastive needs a temperature above 0, a weight from 0 to 1, and 1 ≤ k ≤ queue_size.")
        self.weight = weight
        self.temperature = temperature
        self.k = k
        self.queue_size = queue_size

    def start_queue(self, width: int, device: torch.device | None = None) -> None:
        """A module calls this before training, so that its checkpoints always hold a queue of one shape."""
        self.register_buffer("queue", torch.zeros(self.queue_size, width, device=device))
        self.register_buffer("queue_labels", torch.full([self.queue_size], -1, device=device))  # -1 marks a free place.

    def forward(self, logits: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        if not hasattr(self, "queue"):
            self.start_queue(features.shape[1], features.device)
        unit, same = normalize(features), labels[:, None] == self.queue_labels
        similarity = unit @ self.queue.to(unit).T / self.temperature
        floor = torch.finfo(similarity.dtype).min / 4  # Minus infinity would give NaN gradients.
        others = similarity.masked_fill(same | (self.queue_labels < 0), floor).logsumexp(1, keepdim=True)
        nearest, places = similarity.masked_fill(~same, floor).topk(self.k)
        exists = same.gather(1, places)
        contrast = _row_means(softplus(others - nearest).masked_fill(~exists, 0), exists).mean()
        self.queue = torch.cat([unit.detach().to(self.queue), self.queue])[: self.queue_size].clone()
        self.queue_labels = torch.cat([labels, self.queue_labels])[: self.queue_size].clone()
        return (1 - self.weight) * cross_entropy(logits, labels) + self.weight * contrast


class CosineMargin(Loss):
    """Cross-entropy that wants a text's cosine to its own class to lead by 0.2 (Wang et al., 2018).

    It is named `prototype` in configs, and reads the logits of a `CosineHead`.
    """

    name = "prototype"

    def forward(self, logits: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        is_own = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
        return cross_entropy(logits - 0.2 * COSINE_SCALE * is_own, labels)


LOSSES: dict[str, type[Loss]] = {"ce": CrossEntropy, "scl": SupervisedContrastive, "margin": Margin}
