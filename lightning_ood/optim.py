"""RecAdam: Adam that first recalls the pre-trained weights and then turns to the task (Chen et al., 2020)."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Recall:
    """The settings of RecAdam (Chen et al., 2020), for `Classifier(recadam=...)`. The defaults are the GNOME authors'.

    RecAdam first pulls the encoder towards its pre-trained weights, and then gradually turns to the task. At optimiser
    step t = 1, 2, ..., the task's share of the update is sigmoid(k·(t − t₀)). The pull has the rest.

    Args:
        steepness: k, which sets how quickly the task takes over.
        midpoint: t₀, the step at which the task's share is one half. The encoder hardly moves before it.
        strength: The strength c of the pull towards the pre-trained weights.
    """

    steepness: float = 0.2
    midpoint: int = 1000
    strength: float = 5000.0

    def share(self, step: int) -> float:
        return (1 + math.tanh(self.steepness * (step - self.midpoint) / 2)) / 2  # σ, without overflow


class RecAdam(torch.optim.Adam):
    """Adam with a pull towards the pre-trained weights θ₀, which fades as training goes on.

    Let Δ be Adam's step at the learning rate η, a the task's share from `Recall`, and c its strength. A step is
    θ ← θ − a·Δ, and then θ ← θ − η·(1 − a)·c·(θ − θ₀).

    This applies to the parameter groups marked `"recall": True`, and the others get plain Adam. θ₀ is the weights at
    construction. It is saved with the group, so that it is still the pre-trained weights when a run is continued.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], recall: Recall, **adam: Any) -> None:
        super().__init__(groups, **adam)
        self.recall = recall
        for group in self.param_groups:
            if group.get("recall"):
                group.update(anchors=[weights.detach().clone() for weights in group["params"]], steps=0)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        recalling = [(group, group["lr"]) for group in self.param_groups if group.get("recall")]
        for group, rate in recalling:
            group["steps"] += 1
            group["lr"] = rate * self.recall.share(group["steps"])
        super().step()
        for group, rate in recalling:
            pull = (rate - group["lr"]) * self.recall.strength
            group["lr"] = rate
            if pull:
                if group["anchors"][0].device != (device := group["params"][0].device):  # After a resume.
                    group["anchors"] = [anchor.to(device) for anchor in group["anchors"]]
                torch._foreach_lerp_(group["params"], group["anchors"], pull)  # One call for all weights.
        return loss
