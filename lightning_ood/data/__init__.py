"""LightningDataModules. `PairData` is defined in `paraphrase`, and has its public name here."""

from lightning_ood.data.text import BenchmarkData, CustomData, ListData
from lightning_ood.lazy import lazy_names

__all__ = ["BenchmarkData", "CustomData", "ListData", "PairData"]
__getattr__ = lazy_names(__name__, {"PairData": "lightning_ood.paraphrase.data"})
