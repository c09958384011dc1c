"""OOD scores during and after training."""

from lightning_ood.callbacks.tracking import OODTracker

__all__ = ["OODTracker"]
