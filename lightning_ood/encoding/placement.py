"""Where a pass runs: device, precision and the processes that share it."""

import atexit
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed

from lightning_ood.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    """One process's part in a pass. `precision` is `float32`, or `bfloat16` or `float16` for autocast."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "float32"
    rank: int = 0
    world_size: int = 1

    def autocast(self) -> AbstractContextManager[Any]:
        reduced = self.precision != "float32"
        return torch.autocast(self.device.type, getattr(torch, self.precision) if reduced else None, enabled=reduced)

    def isolated_random_state(self) -> AbstractContextManager[Any]:
        devices = [] if self.device.type == "cpu" else [self.device]
        return torch.random.fork_rng(devices, device_type=self.device.type)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in the order of ranks. All processes must call this together."""
        values = [value] * self.world_size
        if self.world_size > 1:
            torch.distributed.all_gather_object(values, value, group=_patient(torch.distributed.group.WORLD))
        return values

    def wait(self) -> None:
        """Until every process is here, however long rank 0 takes over work of its own."""
        self.gather(None)


@cache
def _patient(world: object) -> Any:
    """The processes of `world` again, without its limit of half an hour. That limit still guards the gradients.

    Unlike NCCL, Gloo notices at once that a process has died, and takes no GPU memory for what is gathered.
    """
    return torch.distributed.new_group(backend="gloo", timeout=timedelta(days=7))


@atexit.register
def _end_groups() -> None:
    """Let Gloo's threads end while Python still runs. One that frees its last tensors any later aborts the process."""
    if _patient.cache_info().currsize:
        _patient.cache_clear()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def find_device(name: str | None) -> torch.device:
    """The named device, or else an accelerator if there is one."""
    try:
        device = torch.device(name or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"The device {name!r} is not available. Use --device cpu, or one such as cuda:0.") from error
    return device
