"""Detectors: tensors or arrays in, one score a row out, higher for more unfamiliar input.

To add one, see "A detector" in `docs/extending.md`. Short names such as `md_ft` are in `scoring/presets.py`.
"""

from lightning_ood.detectors.base import Detector
from lightning_ood.detectors.boundaries import ADB
from lightning_ood.detectors.fusion import Fusion
from lightning_ood.detectors.head import FDBD, SCALE, NNGuide, ReAct, ViM
from lightning_ood.detectors.logits import (
    D2U,
    GEN,
    MSP,
    Energy,
    Entropy,
    KLMatching,
    LikelihoodRatio,
    MaxLogit,
    MCDropout,
    MeanValue,
)
from lightning_ood.detectors.mahalanobis import Mahalanobis, MahalanobisRatio, RelativeMahalanobis
from lightning_ood.detectors.neighbours import KNN, LOF, FLatS, WhitenedKNN

__all__ = [
    "ADB",
    "D2U",
    "FDBD",
    "GEN",
    "KNN",
    "LOF",
    "MSP",
    "SCALE",
    "Detector",
    "Energy",
    "Entropy",
    "FLatS",
    "Fusion",
    "KLMatching",
    "LikelihoodRatio",
    "MCDropout",
    "Mahalanobis",
    "MahalanobisRatio",
    "MaxLogit",
    "MeanValue",
    "NNGuide",
    "ReAct",
    "RelativeMahalanobis",
    "ViM",
    "WhitenedKNN",
]
