"""Finding a device, copying to it, and saying what to do when it fails."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor

from lightning_ood.errors import UserError

FREE_THE_GPU = "Stop other programs that use the GPU, or choose another device, such as cpu."


class OutOfMemory(UserError, torch.OutOfMemoryError):
    """An accelerator's memory ran out. The message names the setting to lower, and quotes torch's message."""


@contextmanager
def if_out_of_memory(remedy: str) -> Iterator[None]:
    """If the block runs out of memory, raise `OutOfMemory` with `remedy`, unless an inner block has given one."""
    try:
        yield
    except OutOfMemory:
        raise
    except RuntimeError as error:
        # Apple's GPUs, CUDA itself and its libraries do not raise torch.OutOfMemoryError, so check the message too.
        if not isinstance(error, torch.OutOfMemoryError) and not re.search("out of memory|ALLOC_FAILED", str(error)):
            raise
        raise OutOfMemory(f"The GPU ran out of memory. {remedy}\nPyTorch says: {_first_line(error)}") from error


def find_device(name: str | torch.device | None) -> torch.device:
    """Return the named device, or else an accelerator if there is one, after checking that it works."""
    name = name or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        with if_out_of_memory(FREE_THE_GPU):
            device = torch.device(name)
            torch.empty(1, device=device).zero_()  # Only this fails if torch was built without code for the card.
    except OutOfMemory:
        raise
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"The device {str(name)!r} is not available: {_first_line(error)}\n{_advice(name)}") from error
    return device


def _advice(device: str | torch.device) -> str:
    advice = (
        "Devices have names such as cpu, cuda, cuda:1 and mps. For the CPU, give --device cpu; in `fit`, "
        '--trainer.accelerator cpu; or in Python, device="cpu".'
    )
    if not str(device).startswith("cuda"):
        return advice
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return f"torch {torch.__version__} {build}. docs/gpu.md says which build suits which driver and card.\n{advice}"


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the work that is queued on a CUDA device. On Apple's GPUs that would not be safe."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Turn autocast off. This also works on a device that has none, such as `meta`."""
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention, which torch prefers on an H100. It plans anew for each shape of batch."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if enabled:  # Never restore "off": another thread may have turned it on again meanwhile.
            torch.backends.cuda.enable_cudnn_sdp(True)


def _first_line(error: BaseException) -> str:
    return shorten(str(error).strip().partition("\n")[0], 500, placeholder=" ...")
