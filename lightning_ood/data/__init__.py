"""LightningDataModules, for texts and for sentence pairs."""

from lightning_ood.data.pairs import PairData
from lightning_ood.data.text import BenchmarkData, CustomData, ListData

__all__ = ["BenchmarkData", "CustomData", "ListData", "PairData"]
