"""Train text classifiers with PyTorch Lightning and tell when not to trust them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_ood.guard import Guard, Verdict

__all__ = ["Guard", "Verdict"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Torch takes seconds to load, so it waits until a guard is asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module("lightning_ood.guard"), name)
