"""Keeping the weights that did best on validation."""

import math

from torch import Tensor, nn


class BestWeights:
    """A copy, in the computer's main memory, of a module's weights at the moment when it did best.

    Attributes:
        quality: The best so far. Higher is better, the earlier one wins a tie, and NaN never wins.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._weights: dict[str, Tensor] = {}
        self.quality = -math.inf

    def offer(self, quality: float) -> bool:
        """Keep the module's present weights if they are the best so far, and return whether they are."""
        if is_best := quality > self.quality:
            self.quality = quality
            self._weights = {key: value.to("cpu", copy=True) for key, value in self._module.state_dict().items()}
        return is_best

    def restore(self) -> bool:
        """Put the best weights back into the module, and return whether there were any."""
        if self._weights:
            self._module.load_state_dict(self._weights)
        return bool(self._weights)
