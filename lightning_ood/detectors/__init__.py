"""Detectors: tensors or arrays in, one score a row out, higher for more unfamiliar input.

To add one, see "A detector" in `docs/extending.md`. Short names such as `md_ft` are in `scoring/presets.py`.
"""

from lightning_ood.detectors.base import Detector
from lightning_ood.detectors.fusion import Fusion
from lightning_ood.detectors.logits import D2U, MSP, Energy, MCDropout, MeanValue
from lightning_ood.detectors.mahalanobis import Mahalanobis, MahalanobisRatio, RelativeMahalanobis
from lightning_ood.detectors.neighbours import KNN, LOF, WhitenedKNN

__all__ = [
    "D2U",
    "KNN",
    "LOF",
    "MSP",
    "Detector",
    "Energy",
    "Fusion",
    "MCDropout",
    "Mahalanobis",
    "MahalanobisRatio",
    "MeanValue",
    "RelativeMahalanobis",
    "WhitenedKNN",
]
