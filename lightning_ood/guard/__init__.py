"""The saved predictor that applications load. Nothing here needs Lightning or wandb, except `Guard.fit`."""

from lightning_ood.guard.guard import Guard
from lightning_ood.guard.verdicts import Drift, Neighbour, Verdict

__all__ = ["Drift", "Guard", "Neighbour", "Verdict"]
