"""LightningDataModules."""

from lightning_ood.data.custom import CustomData
from lightning_ood.data.datamodule import BenchmarkData
from lightning_ood.data.pairs import PairData

__all__ = ["BenchmarkData", "CustomData", "PairData"]
