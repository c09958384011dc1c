"""OOD scores during and after training."""

from lightning_ood.callbacks.tracking import OODTracker
from lightning_ood.callbacks.transfer import TransferTracker

__all__ = ["OODTracker", "TransferTracker"]
