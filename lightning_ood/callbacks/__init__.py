"""Lightning callbacks. `TransferTracker` is defined in `paraphrase`, and has its public name here."""

from lightning_ood.callbacks.probing import ProbeTracker
from lightning_ood.callbacks.tracking import OODTracker
from lightning_ood.lazy import lazy_names

__all__ = ["OODTracker", "ProbeTracker", "TransferTracker"]
__getattr__ = lazy_names(__name__, {"TransferTracker": "lightning_ood.paraphrase.callbacks"})
