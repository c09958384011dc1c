"""The base of our DataModules, whose batches depend neither on the number of devices nor on a stop and restart."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, TypedDict

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_ood.corpus.splits import Pairs, Split
from lightning_ood.errors import UserError
from lightning_ood.libraries import batches_done_in_epoch
from lightning_ood.runs.directory import split_digest
from lightning_ood.texts import Pair

FILLER = -1


class Share(list[int]):
    """One rank's rows of a global batch, or `[FILLER]` if it has none.

    Attributes:
        counts: How many rows each rank has.
    """

    def __init__(self, batch: Sequence[int], rank: int, world_size: int) -> None:
        super().__init__(batch[rank::world_size] or [FILLER])
        self.counts = [len(batch[other::world_size]) for other in range(world_size)]


class GlobalBatchSampler(DistributedSampler):
    """Cuts the rows into global batches, keeps the last short one, and yields this rank's share of each.

    A rank that a short batch leaves empty gets `[FILLER]`, so that all ranks take the same number of steps and no
    row is repeated. It is a `DistributedSampler` so that Lightning sets its epoch and does not shard it again.

    >>> [list(GlobalBatchSampler(5, batch_size=4, rank=rank, world_size=2)) for rank in (0, 1)]
    [[[0, 2], [4]], [[1, 3], [-1]]]
    """

    def __init__(self, size: int, batch_size: int, rank: int = 0, world_size: int = 1, seed: int | None = None) -> None:
        """With a `seed`, each epoch is shuffled differently. Without one, the rows keep their order."""
        super().__init__(range(size), world_size, rank, shuffle=seed is not None, seed=seed or 0)  # type: ignore[arg-type]
        self.size = size
        self.batch_size = batch_size
        self._consumed: dict[int, int] = {}

    def skip(self, epoch: int, batches: int) -> None:
        """Leave out the first `batches` of `epoch`, which a resumed run has been trained on."""
        self._consumed = {epoch: batches}

    def __len__(self) -> int:
        """Count a whole epoch's batches even after `skip`, since Lightning counts on from where it stopped."""
        return -(-self.size // self.batch_size)

    def __iter__(self) -> Iterator[Share]:
        # A generator, because Lightning asks for the first iterator before it sets the epoch.
        order = (
            np.random.default_rng([self.seed, self.epoch]).permutation(self.size) if self.shuffle else range(self.size)
        )
        for start in range(self._consumed.get(self.epoch, 0) * self.batch_size, self.size, self.batch_size):
            yield Share([int(row) for row in order[start : start + self.batch_size]], self.rank, self.num_replicas)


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
    """A DataModule with loaders for the splits of a subclass's `corpus`.

    Attributes:
        name: What `results.json` calls the benchmark.
        published: Whether a paper reports on it, so that settings other than the paper's are departures.
        order_seed: Seeds the order of batches. By default it is that of `seed_everything`.
        predicted: What `trainer.predict` goes over, in place of the test split.
    """

    name: str
    published: bool
    predicted: Split | None = None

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
        """Return the rows that the loader of `train`, `validation` or `test` goes over."""
        return getattr(self.corpus, name)

    def default_epochs(self) -> int | None:
        """Return the epochs to train for if the Trainer sets none, or None to use the module's default."""
        return None

    def recipe(self) -> dict[str, Any]:
        """Return the data's part of the recipe. A hash of the texts stands in for the files that they came from."""
        splits = {name: f"{len(split)} texts, {split_digest(split)}" for name, split in self.corpus.splits.items()}
        return {"benchmark": self.name, "batch_size": self.batch_size, "splits": splits}

    def train_dataloader(self) -> DataLoader[Batch]:
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.order_seed is None else self.order_seed
        loader, self._sampler = self.loader_of(self.split("train"), seed)
        self._sampler.skip(**self._position)
        return loader

    def val_dataloader(self) -> DataLoader[Batch]:
        return self.loader_of(self.split("validation"))[0]

    def test_dataloader(self) -> DataLoader[Batch]:
        return self.loader_of(self.split("test"))[0]

    def predict_dataloader(self) -> DataLoader[Batch]:
        return self.loader_of(self.predicted or self.split("test"))[0]

    def state_dict(self) -> dict[str, Any]:
        if self.trainer is None or self._sampler is None:
            return self._position
        return {"epoch": self._sampler.epoch, "batches": batches_done_in_epoch(self.trainer)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._position = state_dict

    def loader_of(self, split: Split, seed: int | None = None) -> tuple[DataLoader[Batch], GlobalBatchSampler]:
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        sampler = GlobalBatchSampler(len(split), self.batch_size, rank, world_size, seed)
        # Without a generator of its own, each new iterator would draw from the random state of training.
        options: dict[str, Any] = {"batch_size": None, "collate_fn": dict, "generator": torch.Generator()}
        return DataLoader(_Batches(split), sampler=sampler, **options), sampler
