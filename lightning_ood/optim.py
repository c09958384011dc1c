"""RecAdam: Adam that first recalls the pre-trained weights and then turns to the task (Chen et al., 2020)."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Recall:
    """RecAdam's settings, with the GNOME authors' defaults.

    Args:
        steepness: k in the task's share a_t = σ(k·(t − t₀)) at optimiser step t = 1, 2, ...
        midpoint: t₀. The encoder hardly moves before this step.
        strength: c, the pull towards the pre-trained weights.
    """

    steepness: float = 0.2
    midpoint: int = 1000
    strength: float = 5000.0

    def share(self, step: int) -> float:
        return (1 + math.tanh(self.steepness * (step - self.midpoint) / 2)) / 2  # σ, without overflow


class RecAdam(torch.optim.Adam):
    """With Δ Adam's step at rate η: θ ← θ − a_t·Δ, then θ ← θ − η·(1 − a_t)·c·(θ − θ₀).

    Only groups marked `"recall": True` are treated so; the others get plain Adam. θ₀ is the weights at construction.
    It is saved with the group, so it is still the pre-trained weights after a resume.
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
