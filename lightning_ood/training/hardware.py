"""How many devices a Trainer takes, and what to say when one of them fails."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import (
    LightningEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from pytorch_lightning.utilities import rank_zero_info
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lightning_ood.encoders.devices import find_device, if_out_of_memory
from lightning_ood.errors import UserError

_SMALLER_BATCHES = (
    "Lower --data.batch_size, and raise --trainer.accumulate_grad_batches by the same factor to keep the size of a "
    "step. A lower max_length of the model, or --trainer.precision bf16-mixed, also saves memory."
)


def device_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`devices` and `num_nodes` for a Trainer. Left unset, they mean one device, where Lightning would take all.

    Processes that srun or torchrun has started get a device each. A strategy, several nodes or mpirun ask for all.
    """
    defaults: dict[str, Any] = {"devices": 1, "num_nodes": 1}
    if TorchElasticEnvironment.detect():
        here, everywhere = (int(os.environ.get(name, 1)) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"))
        defaults = {"devices": here, "num_nodes": everywhere // here}
    elif SLURMEnvironment.detect():
        if os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ:
            defaults["plugins"] = [LightningEnvironment()]  # A job's script, without srun, is not one of its tasks.
        else:
            tasks = min(int(os.environ.get("SLURM_NTASKS_PER_NODE", 1)), int(os.environ["SLURM_NTASKS"]))
            defaults = {"devices": tasks, "num_nodes": int(os.environ.get("SLURM_NNODES", 1))}
    else:
        several = settings["strategy"] != "auto" or settings["num_nodes"] not in (None, 1)
        try:
            several = MPIEnvironment.detect() or several
        except RuntimeError:  # mpi4py is installed and its library is not loaded, which would stop Lightning too.
            defaults["plugins"] = [LightningEnvironment()]
        defaults["devices"] = "auto" if several else 1
    return {key: value if settings[key] is None else settings[key] for key, value in defaults.items()}


def make_trainer(settings: Mapping[str, Any]) -> Trainer:
    """Lightning refuses a GPU that it cannot see without saying why. PyTorch knows."""
    try:
        return Trainer(**settings)
    except MisconfigurationException:
        if settings["accelerator"] in ("gpu", "cuda") and not torch.backends.mps.is_available():
            find_device("cuda")
        raise


def mention_idle_gpus(trainer: Trainer) -> None:
    alone = trainer.strategy.root_device.type == "cuda" and trainer.world_size == 1
    if alone and (count := trainer.accelerator.auto_device_count()) > 1:
        rank_zero_info(f"Training on 1 of {count} GPUs. --trainer.devices {count} shares each batch among all.")


@contextmanager
def explaining_device_failures(trainer: Trainer) -> Iterator[None]:
    """Around `Trainer.fit`. Lightning chooses any GPU that the driver lists, even one that torch cannot use."""
    try:
        with if_out_of_memory(_SMALLER_BATCHES):
            yield
    except UserError:
        raise
    except Exception:  # A build of torch without CUDA fails with an AttributeError.
        if not trainer.global_step:
            find_device(trainer.strategy.root_device)  # It names the cause if the device is at fault.
        raise
