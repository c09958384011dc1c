"""Callbacks that tests put into runs. They write beside the run, since some run in processes of their own."""

import os
import signal
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from pytorch_lightning import Callback
from torch.distributed.distributed_c10d import _set_pg_timeout

from lightning_ood.modules.base import placement_of


class Spy(Callback):
    """Saves, for each rank, every step's rows and the first step's gradients, and the final weights."""

    def __init__(self):
        self._seen = {"rows": [], "dropout_on": []}

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if str(trainer.global_step) == os.environ.get("SPY_STOPS_AT"):
            raise InterruptedError
        at, _, name = os.environ.get("SPY_SIGNALS_AT", "").partition(" ")
        if str(trainer.global_step) == at and trainer.global_rank == trainer.world_size - 1:
            signal.raise_signal(signal.Signals[name])
        self._seen["rows"].append(batch["rows"].tolist())
        if not batch["pairs"]:
            self._check_dropout(pl_module, batch)

    def _check_dropout(self, pl_module, batch):
        with torch.no_grad(), torch.random.fork_rng():
            tokens = pl_module.network.tokenize(batch["texts"])
            outputs = [["logits"]] if hasattr(pl_module, "classes") else []
            first, second = (str(pl_module.network(tokens, *outputs)) for _ in range(2))
        self._seen["dropout_on"].append(first != second)

    def on_train_start(self, trainer, pl_module):
        self._seen["start"] = {name: value.clone() for name, value in pl_module.state_dict().items()}

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self._seen.setdefault("gradients", {name: each.grad.clone() for name, each in pl_module.named_parameters()})

    def on_train_end(self, trainer, pl_module):
        path = Path(trainer.default_root_dir) / f"spy-{trainer.global_rank}.pt"
        torch.save(self._seen | {"end": pl_module.state_dict()}, path)


SPY = "--trainer.callbacks+=tests.spies.Spy"


def spied(run_dir, rank=0):
    return torch.load(Path(run_dir) / f"spy-{rank}.pt", weights_only=True, map_location="cpu")


class SlowWriter(Callback):
    """Rank 0 dawdles in an epoch's round and at the end, for longer than the default process group waits."""

    def setup(self, trainer, pl_module, stage):
        for key, name in [("specs", "measure"), ("finish", "finish")]:
            owner = next(each for each in trainer.callbacks if hasattr(each, key))
            setattr(owner, name, partial(self._slowly, trainer, getattr(owner, name)))

    def _slowly(self, trainer, work, *args):
        result = work(*args)
        if trainer.global_step:
            placement_of(trainer).wait()
            _set_pg_timeout(timedelta(seconds=3))
            time.sleep(4 * trainer.is_global_zero)
        return result

    def teardown(self, trainer, pl_module, stage):
        trainer.strategy.barrier()
        _set_pg_timeout(timedelta(minutes=30))
