"""What each benchmark is, and where to get its data."""

from lightning_ood.catalogue.benchmark import Benchmark, Corpus, Split
from lightning_ood.catalogue.registry import get_benchmark

__all__ = ["Benchmark", "Corpus", "Split", "get_benchmark"]
