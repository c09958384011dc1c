"""OOD metrics, as functions of `(id_scores, ood_scores)` and as torchmetrics classes."""

from lightning_ood.metrics.functional import aupr_in, aupr_out, auroc, far95, frr95, oscr
from lightning_ood.metrics.stateful import AUROC, FAR95, FRR95, AUPRIn, AUPROut

__all__ = ["AUROC", "FAR95", "FRR95", "AUPRIn", "AUPROut", "aupr_in", "aupr_out", "auroc", "far95", "frr95", "oscr"]
