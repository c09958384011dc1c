"""Batches that do not depend on the number of devices."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import DistributedSampler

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
        """With a `seed`, each epoch has an order of its own."""
        super().__init__(range(size), world_size, rank, shuffle=seed is not None, seed=seed or 0)  # type: ignore[arg-type]
        self.size = size
        self.batch_size = batch_size
        self._consumed: dict[int, int] = {}

    def skip(self, epoch: int, batches: int) -> None:
        """Leave out the first `batches` of `epoch`, which a resumed run has been trained on."""
        self._consumed = {epoch: batches}

    def __len__(self) -> int:
        """A whole epoch's, since Lightning counts on from the batches consumed."""
        return -(-self.size // self.batch_size)

    def __iter__(self) -> Iterator[Share]:
        # A generator, because Lightning asks for the first iterator before it sets the epoch.
        order = (
            np.random.default_rng([self.seed, self.epoch]).permutation(self.size) if self.shuffle else range(self.size)
        )
        for start in range(self._consumed.get(self.epoch, 0) * self.batch_size, self.size, self.batch_size):
            yield Share([int(row) for row in order[start : start + self.batch_size]], self.rank, self.num_replicas)
