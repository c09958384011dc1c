"""Detectors that read a model's outputs: its logits, or its loss."""

import math
from typing import Literal

import torch
from torch import Tensor

from lightning_ood.detectors.base import Detector
from lightning_ood.errors import UserError, unknown


class MSP(Detector):
    """Minus the maximum softmax probability (Hendrycks and Gimpel, 2017).

    For a row of logits f, the score is −max softmax(f / temperature). It is higher when the classifier is less sure.
    It needs no fitting.

    Args:
        temperature: Divides the logits. With 1000, this is the detector that the GNOME paper calls "Scaling".

    >>> MSP().score([[0.0, 0.0]]).tolist()
    [-0.5]
    """

    usual_view = "ft.logits"

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        if not temperature > 0:
            raise UserError(f"The temperature must be above 0, not {temperature}.")
        self.temperature = temperature

    def compute(self, features: Tensor) -> Tensor:
        return -(features / self.temperature).softmax(-1).amax(-1)


class Energy(Detector):
    """The free energy of the logits (Liu et al., 2020).

    For a row of logits f, the score is −logsumexp(f). It is higher when all logits are low, and needs no fitting.
    Eq. 8 of the GNOME paper prints it without the logarithm; this follows the authors' code.

    >>> Energy().score([[2.0]]).tolist()
    [-2.0]
    """

    usual_view = "ft.logits"

    def compute(self, features: Tensor) -> Tensor:
        return -features.logsumexp(-1)


class D2U(Detector):
    """Minus the distance from the predicted probabilities to the uniform distribution (Wu et al., 2022).

    For a row of C logits f, the score is −KL(uniform ‖ softmax(f)) = mean(f) + log C − logsumexp(f). Its highest value
    is 0, when the classifier finds all classes equally likely. It needs no fitting.
    """

    usual_view = "ft.logits"

    def compute(self, features: Tensor) -> Tensor:
        return features.log_softmax(-1).mean(-1) + math.log(features.shape[-1])


class MCDropout(Detector):
    """`MSP`, averaged over several forward passes with dropout switched on (Monte Carlo dropout).

    It takes logits of shape (rows, passes, classes). The score is higher when the classifier is less sure, and needs
    no fitting.

    Args:
        average: `maxima` averages each pass's maximum probability, as the GNOME authors' code does. `probabilities`
            averages the probabilities first and then takes the maximum, which is the other way to read their paper.
    """

    input_dimensions = 3

    def __init__(self, average: Literal["maxima", "probabilities"] = "maxima") -> None:
        super().__init__()
        if average not in ("maxima", "probabilities"):
            raise unknown("average", average, ["maxima", "probabilities"])
        self.average = average

    def compute(self, features: Tensor) -> Tensor:
        probabilities = features.softmax(-1)
        return -(probabilities.amax(-1).mean(1) if self.average == "maxima" else probabilities.mean(1).amax(-1))


class MeanValue(Detector):
    """The mean of each row, for values that are already higher for more unfamiliar input.

    The detector `ppl` is this class on a language model's loss. It needs no fitting.
    """

    def compute(self, features: Tensor) -> Tensor:
        return features.mean(-1)


class MaxLogit(Detector):
    """Minus the largest logit (Hendrycks et al., 2022). Higher is more unfamiliar, and it needs no fitting.

    >>> MaxLogit().score([[2.0, 5.0]]).tolist()
    [-5.0]
    """

    usual_view = "ft.logits"

    def compute(self, features: Tensor) -> Tensor:
        return -features.amax(1)


class Entropy(Detector):
    """The entropy −Σ p·log p of p = softmax(f), for logits f. Higher is more unfamiliar, and it needs no fitting."""

    usual_view = "ft.logits"

    def compute(self, features: Tensor) -> Tensor:
        return -(features.softmax(1) * features.log_softmax(1)).sum(1)


class GEN(Detector):
    """Generalised entropy (Liu et al., 2023). Higher is more unfamiliar, and it needs no fitting.

    For a row of logits f, the score is Σ p^γ·(1 − p)^γ over the `top` largest values p of softmax(f).

    Args:
        gamma: γ, above 0.
        top: M in the paper. If there are fewer classes, all are used.
    """

    usual_view = "ft.logits"

    def __init__(self, gamma: float = 0.1, top: int = 100) -> None:
        super().__init__()
        if not gamma > 0 or not isinstance(top, int) or top < 1:
            raise UserError(f"GEN needs a gamma above 0 and a whole `top` of at least 1, not {gamma} and {top!r}.")
        self.gamma = gamma
        self.top = top

    def compute(self, features: Tensor) -> Tensor:
        largest = features.softmax(1).topk(min(self.top, features.shape[1])).values
        return (largest * (1 - largest)).pow(self.gamma).sum(1)


class KLMatching(Detector):
    """The divergence from the typical probabilities of a class (Hendrycks et al., 2022). Higher is more unfamiliar.

    The template d_c is the mean of softmax(f) over the fitted rows that are predicted as class c. The score is the
    minimum over c of KL(softmax(f) ‖ d_c). Labels are not used. The paper fits on validation rows, and a run here fits
    every detector on the training rows.
    """

    usual_view = "ft.logits"
    log_templates: Tensor

    def learn(self, features: Tensor, labels: Tensor) -> None:
        logs, predicted = features.log_softmax(1), features.argmax(1)
        groups = [logs[predicted == each] for each in predicted.unique()]
        self.register_buffer("log_templates", torch.stack([rows.logsumexp(0) - math.log(len(rows)) for rows in groups]))

    def compute(self, features: Tensor) -> Tensor:
        probabilities = features.softmax(1)
        return (probabilities * features.log_softmax(1)).sum(1) - (probabilities @ self.log_templates.T).amax(1)


class LikelihoodRatio(Detector):
    """How much likelier a text is under a language model's base than after fine-tuning (Zhang et al., 2024).

    A row has two losses, −log p(text): the fine-tuned model's, and then the base model's. The score is the first minus
    the second, log(p_base / p_tuned). Higher is more unfamiliar, and it needs no fitting.

    >>> LikelihoodRatio().score([[30.0, 42.0]]).tolist()
    [-12.0]
    """

    def compute(self, features: Tensor) -> Tensor:
        if features.shape[1] != 2:
            raise UserError(f"LikelihoodRatio takes two losses a row, not {features.shape[1]}.")
        return features[:, 0] - features[:, 1]
