"""What each benchmark is, and where to get its data."""

from lightning_ood.catalogue.benchmark import Benchmark
from lightning_ood.catalogue.registry import get_benchmark
from lightning_ood.corpus.splits import Corpus, Split

__all__ = ["Benchmark", "Corpus", "Split", "get_benchmark"]
