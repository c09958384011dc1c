"""LightningDataModules."""

from lightning_ood.data.custom import CustomData
from lightning_ood.data.datamodule import BenchmarkData

__all__ = ["BenchmarkData", "CustomData"]
