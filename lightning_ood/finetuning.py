"""Fine-tuning in memory, for `Guard.fit`. It writes no run directory and uses no logger."""

from typing import Any, Literal

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from tqdm import tqdm

from lightning_ood.corpus.splits import Corpus
from lightning_ood.data.text import CorpusData
from lightning_ood.encoders.devices import if_out_of_memory
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.libraries import quiet_lightning
from lightning_ood.modules import Classifier
from lightning_ood.progress import progress
from lightning_ood.selection import BestWeights


def fine_tune(
    corpus: Corpus,
    backbone: str,
    loss: Literal["ce", "prototype"],
    lr: float | None,
    epochs: int | None,
    max_length: int,
    seed: int,
    placement: Placement,
) -> HuggingFaceEncoder:
    """Return `backbone` with a classification head, as it was after the epoch with the lowest validation loss."""
    data = CorpusData(lambda: corpus)
    data.order_seed = seed
    torch.manual_seed(seed)
    module = Classifier(data.classes, backbone, lr, max_length, loss, select_by="loss")
    epochs = epochs or module.default_epochs(len(corpus.train)) or data.default_epochs()
    steps = epochs * -(-len(corpus.train) // data.batch_size)
    best, device = BestWeights(module), placement.device
    remedy = "Lower `max_length`, choose a smaller `backbone`, or fine-tune nothing with freeze_encoder=True."
    with quiet_lightning(), if_out_of_memory(remedy), progress("Fine-tuning", "steps", steps) as bar:
        Trainer(
            accelerator=device.type,
            devices=1 if device.index is None or device.type == "cpu" else [device.index],
            plugins=[LightningEnvironment()],  # One process, even inside a cluster's job.
            precision="bf16-mixed" if placement.precision == "bfloat16" else "32-true",
            max_epochs=epochs,
            gradient_clip_val=1.0,
            callbacks=[_Observer(bar, best)],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        ).fit(module, datamodule=data)
    if not best.restore():
        raise UserError(f"Fine-tuning gave NaN at the rate {module.lr:g}. Give a lower `lr`.")
    module.zero_grad()
    return module.network


class _Observer(Callback):
    """Advances the progress bar, and offers the weights of each epoch to `best`."""

    def __init__(self, bar: tqdm, best: BestWeights) -> None:
        self.bar = bar
        self.best = best

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.best.offer(-float(trainer.callback_metrics["val/loss"]))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):  # Lightning would end the process, and a notebook with it.
            raise exception
