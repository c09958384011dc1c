"""OOD metrics, as functions of `(id_scores, ood_scores)` and as torchmetrics classes."""

from typing import TYPE_CHECKING

from lightning_ood.lazy import lazy_names
from lightning_ood.metrics.functional import aupr_in, aupr_out, auroc, far95, frr95, oscr

if TYPE_CHECKING:
    from lightning_ood.metrics.stateful import AUROC, FAR95, FRR95, AUPRIn, AUPROut

__all__ = ["AUROC", "FAR95", "FRR95", "AUPRIn", "AUPROut", "aupr_in", "aupr_out", "auroc", "far95", "frr95", "oscr"]
# A guard needs only the functions, and torchmetrics is slow to import.
__getattr__ = lazy_names(__name__, dict.fromkeys(__all__, "lightning_ood.metrics.stateful"))
