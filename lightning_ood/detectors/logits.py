"""Detectors that read a model's outputs and need no fitting."""

import math
from typing import Literal

from torch import Tensor

from lightning_ood.detectors.base import Detector
from lightning_ood.errors import UserError, unknown


class MSP(Detector):
    """Minus the maximum softmax probability of logits f: −max softmax(f / temperature).

    Hendrycks and Gimpel (2017). With a temperature of 1000 it is the GNOME paper's "Scaling".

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
    """The free energy of logits f: −logsumexp(f). Liu et al. (2020); Eq. 8 of the GNOME paper misprints it."""

    def compute(self, features: Tensor) -> Tensor:
        return -features.logsumexp(-1)


class D2U(Detector):
    """Minus the distance to uniform of C logits f: −KL(U‖p) = mean(f) + log C − logsumexp(f). Wu et al. (2022)."""

    def compute(self, features: Tensor) -> Tensor:
        return features.log_softmax(-1).mean(-1) + math.log(features.shape[-1])


class MCDropout(Detector):
    """MSP over several passes with dropout on, from logits of shape (rows, passes, classes).

    Args:
        average: `maxima` averages each pass's maximum probability, as the GNOME authors' code does.
            `probabilities` takes the maximum of the averaged probabilities, the other reading of their text.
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
    """The mean of each row, for a view that is a score already, such as a language model's loss."""

    def compute(self, features: Tensor) -> Tensor:
        return features.mean(-1)
