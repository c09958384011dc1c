"""Lightning callbacks."""

from lightning_ood.callbacks.probing import ProbeTracker
from lightning_ood.callbacks.tracking import OODTracker
from lightning_ood.callbacks.transfer import TransferTracker

__all__ = ["OODTracker", "ProbeTracker", "TransferTracker"]
