"""Callbacks that tests put into runs. They write beside the run, since some run in processes of their own."""

import os
from pathlib import Path

import torch
from pytorch_lightning import Callback


class Spy(Callback):
    """Saves, for each rank, every step's rows and the first step's gradients, and the final weights."""

    def __init__(self):
        self._seen = {"rows": [], "dropout_on": []}

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if str(trainer.global_step) == os.environ.get("SPY_STOPS_AT"):
            raise InterruptedError
        self._seen["rows"].append(batch["rows"].tolist())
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
    return torch.load(Path(run_dir) / f"spy-{rank}.pt", weights_only=True)
