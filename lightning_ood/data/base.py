"""What all our DataModules share: global batches in an order that a resumed run can take up."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol, TypedDict

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_ood.corpus.splits import Pairs, Split
from lightning_ood.data.sampler import GlobalBatchSampler, Share
from lightning_ood.errors import UserError
from lightning_ood.runs.directory import split_digest
from lightning_ood.texts import Pair


class Batch(TypedDict):
    """One rank's share of a global batch. Only `labels` goes to the device, so reading the rest never waits for it."""

    rows: np.ndarray  # The numbers in their split, or `FILLER`.
    counts: list[int]  # How many real rows each rank has.
    texts: list[str]
    pairs: list[Pair]  # Empty for single texts.
    labels: Tensor


class _Batches(Dataset[Batch]):
    def __init__(self, split: Split) -> None:
        self.split = split

    def __getitem__(self, rows: Share) -> Batch:
        taken = self.split.take(rows)
        return {
            "rows": np.array(rows),
            "counts": rows.counts,
            "texts": taken.texts,
            "pairs": taken.pairs if isinstance(taken, Pairs) else [],
            "labels": torch.tensor(taken.labels or [0] * len(rows)),
        }


class _Corpus(Protocol):
    @property
    def splits(self) -> Mapping[str, Split]: ...

    @property
    def departures(self) -> list[str]: ...


class BaseData(LightningDataModule, ABC):
    """Loaders for the splits of a subclass's `corpus`.

    Attributes:
        name: What `results.json` calls the benchmark.
        published: Whether a paper reports on it, so that settings other than the paper's are departures.
        order_seed: Seeds the order of batches. By default it is that of `seed_everything`.
    """

    name: str
    published: bool

    def __init__(self, batch_size: int, caps: dict[str, int | None] | None, sample_seed: int) -> None:
        super().__init__()
        if batch_size < 1:
            raise UserError(f"data.batch_size is {batch_size}. Give at least 1.")
        self.batch_size = batch_size
        self.caps = caps or {}
        self.sample_seed = sample_seed
        self.order_seed: int | None = None
        self._sampler: GlobalBatchSampler | None = None
        self._position = {"epoch": 0, "batches": 0}

    @property
    @abstractmethod
    def corpus(self) -> _Corpus: ...

    def split(self, name: str) -> Split:
        """What the loader of `train`, `validation` or `test` goes over."""
        return getattr(self.corpus, name)

    def default_epochs(self) -> int | None:
        """How long to train if the Trainer does not say. None leaves it to the module."""
        return None

    def recipe(self) -> dict[str, Any]:
        """What shapes a result. The texts themselves stand for the code and files that they came from."""
        splits = {name: f"{len(split)} texts, {split_digest(split)}" for name, split in self.corpus.splits.items()}
        return {"benchmark": self.name, "batch_size": self.batch_size, "splits": splits}

    def train_dataloader(self) -> DataLoader[Batch]:
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.order_seed is None else self.order_seed
        loader, self._sampler = self._loader("train", seed)
        self._sampler.skip(**self._position)
        return loader

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._loader("validation")[0]

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._loader("test")[0]

    def state_dict(self) -> dict[str, Any]:
        if self.trainer is None or self._sampler is None:
            return self._position
        consumed = self.trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]
        return {"epoch": self._sampler.epoch, "batches": consumed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._position = state_dict

    def _loader(self, name: str, seed: int | None = None) -> tuple[DataLoader[Batch], GlobalBatchSampler]:
        split = self.split(name)
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        sampler = GlobalBatchSampler(len(split), self.batch_size, rank, world_size, seed)
        # Without a generator of its own, each new iterator would draw from the random state of training.
        options: dict[str, Any] = {"batch_size": None, "collate_fn": dict, "generator": torch.Generator()}
        return DataLoader(_Batches(split), sampler=sampler, **options), sampler
