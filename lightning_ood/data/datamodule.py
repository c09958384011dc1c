"""A benchmark as a LightningDataModule."""

import os
from functools import cached_property
from typing import Any, TypedDict

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_ood.catalogue import Benchmark, Corpus, Split, get_benchmark
from lightning_ood.catalogue.checks import checked
from lightning_ood.catalogue.sampling import capped
from lightning_ood.data.sampler import GlobalBatchSampler
from lightning_ood.errors import UserError
from lightning_ood.runs.directory import split_digest


class Batch(TypedDict):
    """One rank's share of a global batch. `rows` are the texts' numbers in their split, or `FILLER`."""

    rows: Tensor
    texts: list[str]
    labels: Tensor


class _Batches(Dataset[Batch]):
    def __init__(self, split: Split) -> None:
        self.split = split

    def __getitem__(self, rows: list[int]) -> Batch:
        taken = self.split.take(rows)
        return {
            "rows": torch.tensor(rows),
            "texts": taken.texts,
            "labels": torch.tensor(taken.labels or [0] * len(rows)),
        }


class BenchmarkData(LightningDataModule):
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
        super().__init__()
        if batch_size < 1:
            raise UserError(f"data.batch_size is {batch_size}. Give at least 1.")
        self.benchmark = get_benchmark(benchmark) if isinstance(benchmark, str) else benchmark
        self.batch_size = batch_size
        self.caps = caps or {}
        self.sample_seed = sample_seed
        self.order_seed: int | None = None  # By default that of `seed_everything`.
        self._sampler: GlobalBatchSampler | None = None
        self._position = {"epoch": 0, "batches": 0}

    @cached_property
    def corpus(self) -> Corpus:
        return capped(checked(self.benchmark.load(), type(self.benchmark).__name__), self.caps, self.sample_seed)

    @property
    def classes(self) -> list[str]:
        return self.corpus.classes

    def default_epochs(self) -> int | None:
        """How long to train if the Trainer does not say. None leaves it to the module."""
        return None

    def recipe(self) -> dict[str, Any]:
        """What shapes a result. The texts themselves stand for the code and files that they came from."""
        splits = {name: f"{len(split)} texts, {split_digest(split)}" for name, split in self.corpus.splits.items()}
        return {
            "benchmark": self.benchmark.name,
            "batch_size": self.batch_size,
            "classes": self.classes,
            "splits": splits,
        }

    def train_dataloader(self) -> DataLoader[Batch]:
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.order_seed is None else self.order_seed
        self._sampler = self._share(self.corpus.train, seed)
        self._sampler.skip(**self._position)
        return self._loader(self.corpus.train, self._sampler)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._loader(self.corpus.validation, self._share(self.corpus.validation))

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._loader(self.corpus.test, self._share(self.corpus.test))

    def state_dict(self) -> dict[str, Any]:
        if self.trainer is None or self._sampler is None:
            return self._position
        consumed = self.trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]
        return {"epoch": self._sampler.epoch, "batches": consumed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._position = state_dict

    def _share(self, split: Split, seed: int | None = None) -> GlobalBatchSampler:
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        return GlobalBatchSampler(len(split), self.batch_size, rank, world_size, seed)

    @staticmethod
    def _loader(split: Split, sampler: GlobalBatchSampler) -> DataLoader[Batch]:
        # Without a generator of its own, each new iterator would draw from the random state of training.
        return DataLoader(_Batches(split), sampler=sampler, batch_size=None, generator=torch.Generator())
