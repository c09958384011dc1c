"""A benchmark as a LightningDataModule."""

from functools import cached_property
from typing import Any

from lightning_ood.catalogue import Benchmark, Corpus, get_benchmark
from lightning_ood.catalogue.checks import checked
from lightning_ood.catalogue.sampling import capped
from lightning_ood.data.base import BaseData


class BenchmarkData(BaseData):
    """The in-distribution splits and OOD sets of a benchmark.

    Args:
        benchmark: A name that `lightning datasets` lists, or the `class_path` of a `Benchmark` of your own.
        batch_size: The global batch, which is shared among the devices.
        caps: The most texts to keep of each named split, such as `{train: 2000, imdb: 500}`. `ood` stands for
            every OOD set. A cap is recorded as a departure.
        sample_seed: Chooses the texts that caps keep. It is apart from the run's seed, so all seeds see the same data.
    """

    def __init__(
        self,
        benchmark: Benchmark | str,
        batch_size: int = 16,
        caps: dict[str, int | None] | None = None,
        sample_seed: int = 0,
    ) -> None:
        super().__init__(batch_size, caps, sample_seed)
        self.benchmark = get_benchmark(benchmark) if isinstance(benchmark, str) else benchmark
        self.name, self.published = self.benchmark.name, self.benchmark.published

    @cached_property
    def corpus(self) -> Corpus:
        return capped(checked(self.benchmark.load(), type(self.benchmark).__name__), self.caps, self.sample_seed)

    @property
    def classes(self) -> list[str]:
        return self.corpus.classes

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"classes": self.classes}
