"""Detectors that read a model's outputs and need no fitting."""

import math
from typing import Literal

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

    def compute(self, features: Tensor) -> Tensor:
        return -features.logsumexp(-1)


class D2U(Detector):
    """Minus the distance from the predicted probabilities to the uniform distribution (Wu et al., 2022).

    For a row of C logits f, the score is −KL(uniform ‖ softmax(f)) = mean(f) + log C − logsumexp(f). Its highest value
    is 0, when the classifier finds all classes equally likely. It needs no fitting.
    """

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
