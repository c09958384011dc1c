"""Building a Trainer on the right number of devices, and explaining to the user why one fails."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import GradientAccumulationScheduler
from pytorch_lightning.plugins.environments import (
    LightningEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from pytorch_lightning.utilities import rank_zero_info
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from lightning_ood.encoders.devices import find_device, if_out_of_memory
from lightning_ood.errors import UserError
from lightning_ood.libraries import compiler_failure
from lightning_ood.loggers.wandb_runs import keep_data_private

_SMALLER_BATCHES = (
    "Lower --data.batch_size, and raise --trainer.accumulate_grad_batches by the same factor to keep the size of a "
    "step. A lower max_length of the model, or --trainer.precision bf16-mixed, also saves memory."
)


def device_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `devices` and `num_nodes` for a Trainer. If unset they mean one device, where Lightning takes all.

    Processes that srun or torchrun started get one device each. With a strategy, several nodes or mpirun, all devices
    are used.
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


@contextmanager
def checking_settings() -> Iterator[None]:
    """Wrap a call in which Lightning only checks settings, so that whatever it refuses is the user's mistake."""
    try:
        yield
    except UserError:
        raise
    except (MisconfigurationException, ValueError, RuntimeError, ImportError) as error:
        raise UserError(f"Lightning refuses these settings: {error}") from error


def make_trainer(settings: Mapping[str, Any]) -> Trainer:
    """Build a Trainer. Lightning refuses a GPU that it cannot see without saying why, so this asks torch."""
    with checking_settings():
        try:
            trainer = Trainer(**settings)
        except MisconfigurationException as error:
            if settings["accelerator"] not in ("gpu", "cuda"):
                raise
            if not torch.backends.mps.is_available():
                find_device("cuda")
            raise MisconfigurationException(f"{error} Without a GPU, use --trainer.accelerator cpu.") from error
        if cluster := getattr(trainer.strategy, "cluster_environment", None):  # Lightning checks only when it starts.
            cluster.validate_settings(trainer.num_devices, trainer.num_nodes)
    keep_data_private(trainer.loggers)
    return trainer


def mention_idle_gpus(trainer: Trainer) -> None:
    alone = trainer.strategy.root_device.type == "cuda" and trainer.world_size == 1
    if alone and (count := trainer.accelerator.auto_device_count()) > 1:
        rank_zero_info(f"Training on 1 of {count} GPUs. --trainer.devices {count} shares each batch among all.")


@contextmanager
def explaining_fit_failures(trainer: Trainer) -> Iterator[None]:
    """Wrap `Trainer.fit`, and turn a failure that the device or the Trainer's settings explain into a `UserError`."""
    try:
        with if_out_of_memory(_SMALLER_BATCHES):
            yield
    except UserError:
        raise
    except Exception as error:  # A build of torch without CUDA fails with an AttributeError.
        if not trainer.global_step:  # Lightning chooses any GPU that the driver lists, even one that torch cannot use.
            find_device(trainer.strategy.root_device)  # This names the cause if the device is at fault.
        if isinstance(error, ValueError | RuntimeError) and _settings_cannot_work(trainer):
            raise UserError(f"Lightning refuses these settings: {error}") from error
        raise


def _settings_cannot_work(trainer: Trainer) -> bool:
    """Return whether `fit` has met one of the faulty settings that Lightning has no exception type for."""
    interval, every, logged = trainer.val_check_interval, trainer.check_val_every_n_epoch, trainer.callback_metrics
    if every and isinstance(interval, int) and interval > trainer.num_training_batches:
        return True
    scheduled = any(isinstance(each, GradientAccumulationScheduler) for each in trainer.callbacks)  # type: ignore[attr-defined]
    if scheduled and trainer.accumulate_grad_batches != 1 and not trainer.global_step:
        return True
    # Early stopping looks for its metric after a validation, or at the end of an epoch that has none.
    validates = trainer.limit_val_batches and (trainer.current_epoch + 1) % (every or 1) == 0
    has_looked = any(key.startswith("val/") for key in logged) or (trainer.is_last_batch and not validates)
    return has_looked and any(each.strict and each.monitor not in logged for each in trainer.early_stopping_callbacks)


@contextmanager
def explaining_lightning_errors() -> Iterator[None]:
    """Wrap a whole command that uses a Trainer, and translate the libraries' exceptions by their types."""
    try:
        yield
    except UserError:
        raise
    except SIGTERMException as stop:  # It would end the process with 0, which a scheduler takes for success.
        raise SystemExit(128 + signal.SIGTERM) from stop
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning exits with 1 after Ctrl-C.
            raise KeyboardInterrupt from None
        raise
    except MisconfigurationException as error:
        raise UserError(f"Lightning refuses these settings: {error}") from error
    except (ValueError, RuntimeError, ImportError) as error:
        if isinstance(error.__cause__, UserError):  # jsonargparse wraps what an optional class raises.
            raise error.__cause__ from None
        if failure := compiler_failure(error):
            cause = str(failure).partition("\n")[0]
            remedy = "Install a compiler, or leave out --model.compile."
            raise UserError(f"torch.compile failed: {cause}\n{remedy}") from error
        raise
