"""Train text classifiers with PyTorch Lightning and tell when not to trust them."""

from typing import TYPE_CHECKING

from lightning_ood import telemetry
from lightning_ood.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_ood.guard import Guard, Verdict

telemetry.turn_off()  # Before any library is imported.

__all__ = ["Guard", "Verdict"]
__version__ = "0.1.0"
# Torch takes seconds to load, so it is not imported until a guard is asked for.
__getattr__ = lazy_names(__name__, dict.fromkeys(__all__, "lightning_ood.guard"))
