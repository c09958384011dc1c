"""Where a pass runs: device, precision and the processes that share it."""

import atexit
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed
from torch import Tensor

from lightning_ood.encoders.devices import without_autocast
from lightning_ood.encoders.emulation import EmulatedProducts, RoundedWeights, cpu_multiplies

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    """One process's part in a pass.

    Attributes:
        precision: `float32`, or `bfloat16` or `float16` for autocast.
        rounded_weights: A cache for a CPU that emulates 16 bits, so that it rounds the weights once and not in every
            pass. Give an empty dict if the models never change.
    """

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "float32"
    rank: int = 0
    world_size: int = 1
    rounded_weights: RoundedWeights | None = field(default=None, compare=False, repr=False)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Compute in `precision`, for one pass without gradients."""
        dtype = getattr(torch, self.precision)
        with ExitStack() as stack:
            if dtype == torch.float32:
                stack.enter_context(without_autocast(self.device))
            else:
                stack.enter_context(torch.autocast(self.device.type, dtype))
                if self.device.type == "cpu" and not cpu_multiplies(dtype):
                    weights = {} if self.rounded_weights is None else self.rounded_weights
                    stack.enter_context(EmulatedProducts(dtype, weights))
            yield

    def isolated_random_state(self) -> AbstractContextManager[Any]:
        devices = [] if self.device.type == "cpu" else [self.device]
        return torch.random.fork_rng(devices, device_type=self.device.type)

    def gather(self, value: T) -> list[T]:
        """Return every process's `value`, in the order of ranks. All processes must call this together.

        The values are pickled, so this is not for each step of training, nor for features.
        """
        values = [value] * self.world_size
        if self.world_size > 1:
            torch.distributed.all_gather_object(values, value, group=_host_group())
        return values

    def gather_rows(self, rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Return every process's `rows`, without gradient. Knowing their `counts` avoids waiting for a GPU."""
        if self.world_size == 1:
            return [rows.detach()]
        mine = rows.new_zeros(max(counts), *rows.shape[1:])
        mine[: len(rows)] = rows.detach()
        parts = [torch.empty_like(mine) for _ in counts]
        torch.distributed.all_gather(parts, mine, group=_host_group() if rows.is_cpu else None)
        return [part[:count] for part, count in zip(parts, counts, strict=True)]

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """Return for each flag whether any process has it set."""
        if self.world_size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        torch.distributed.all_reduce(counts, group=_host_group())
        return [count > 0 for count in counts.tolist()]

    def wait(self) -> None:
        """Wait until every process is here, however long rank 0 spends on its own work."""
        self.gather(None)


def _host_group() -> Any:
    return _long_timeout_group(torch.distributed.group.WORLD)


@cache
def _long_timeout_group(world: object) -> Any:
    """Return a second group of the processes of `world`, without the half-hour timeout of the gradients' group.

    Unlike NCCL, Gloo notices at once that a process has died, and takes no GPU memory for what is gathered.
    """
    return torch.distributed.new_group(backend="gloo", timeout=timedelta(days=7))


@atexit.register
def _end_groups() -> None:
    """End Gloo's threads before Python exits. A thread that frees its last tensors after that aborts the process."""
    if _long_timeout_group.cache_info().currsize:
        # torch 2.7 keeps the interpreter's lock while it waits for those threads. One that has not yet freed its
        # tensors needs that lock, and both would wait for ever.
        time.sleep(0.5)
        _long_timeout_group.cache_clear()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
