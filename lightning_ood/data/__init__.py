"""LightningDataModules."""

from lightning_ood.data.datamodule import BenchmarkData

__all__ = ["BenchmarkData"]
