"""The classifier, with the GNOME paper's recipe as its defaults."""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from pytorch_lightning.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lightning_ood.data.datamodule import Batch
from lightning_ood.encoding.batches import HEADS
from lightning_ood.encoding.cache import CachedEncoder
from lightning_ood.encoding.encoder import DropoutPasses, Encoder
from lightning_ood.encoding.passes import Source
from lightning_ood.errors import UserError, unknown
from lightning_ood.identity import describe
from lightning_ood.losses import LOSSES, Loss
from lightning_ood.metrics.classification import classification_metrics
from lightning_ood.modules.base import TextModule, placement_of
from lightning_ood.modules.head_training import train_head
from lightning_ood.optim import RecAdam, Recall
from lightning_ood.scoring.views import LOGITS


class Classifier(TextModule):
    """Fine-tunes a Hugging Face text encoder with Adam at a constant rate, without warm-up or weight decay.

    Args:
        classes: The name of each class. The command takes them from the data.
        backbone: The name of a model on huggingface.co, or a folder written by `save_pretrained`.
        lr: The learning rate.
        max_length: Texts are cut at this many tokens, special ones included, or at the model's limit if that is less.
        loss: `ce`, `scl`, `margin`, or the `class_path` of a `Loss`, which also lets you change its settings.
        select_by: The validation metric that picks the best epoch. The earlier epoch wins a tie.
        head_lr_scale: The head learns this many times as fast as the encoder.
        head_epochs: LP-FT: first train the head alone on the frozen encoder, for at most this many epochs.
        recadam: Train with RecAdam, with these settings. `{}` gives the GNOME authors'.
    """

    source_names = ("pre", "ft", "mc")
    main_view = LOGITS
    published: ClassVar = {
        "backbone": ("roberta-base", "roberta-large", "bert-base-uncased"),
        "lr": (2e-5,),
        "max_length": (512,),
        "batch_size": (16,),
        "max_epochs": (5,),
        "head_lr_scale": (1, 10),
        "head_epochs": (0, 20),
        "recadam": (None, asdict(Recall())),
        "loss": tuple(describe(loss()) for loss in LOSSES.values()),
    }
    network: Encoder

    def __init__(
        self,
        classes: list[str],
        backbone: str = "FacebookAI/roberta-base",
        lr: float = 2e-5,
        max_length: int = 512,
        loss: Literal["ce", "scl", "margin"] | Loss = "ce",
        select_by: Literal["accuracy", "macro_f1"] = "accuracy",
        head_lr_scale: float = 1.0,
        head_epochs: int = 0,
        recadam: Recall | None = None,
    ) -> None:
        super().__init__(backbone, lr)
        if isinstance(loss, str) and loss not in LOSSES:
            raise unknown("loss", loss, LOSSES)
        if head_lr_scale < 0 or head_epochs < 0:
            raise UserError("model.head_lr_scale and model.head_epochs cannot be negative.")
        if recadam and lr * recadam.strength > 1:
            raise UserError(
                f"RecAdam's pull, lr × strength, is {lr * recadam.strength:g}. Above 1 it overshoots the pre-trained "
                "weights. Lower model.lr or model.recadam.strength."
            )
        self.save_hyperparameters()
        for name in ("loss", "recadam"):  # Objects given from Python would keep checkpoints from loading safely.
            if isinstance(self.hparams.get(name), Loss | Recall):
                del self.hparams[name]
        self.classes = classes
        self.network = Encoder(backbone, len(classes), max_length)
        if head_epochs and not self.network.packs:
            raise UserError(
                f"LP-FT needs a backbone of type {', '.join(HEADS)}. Set model.head_epochs to 0 for {backbone}."
            )
        self.loss = LOSSES[loss]() if isinstance(loss, str) else loss
        self.head_lr_scale = head_lr_scale
        self.head_epochs = head_epochs
        self.recadam = recadam
        self.monitor = (f"val/{select_by}", "max")
        changes = {
            self.loss.name: self.loss.name != "ce",
            "recadam": recadam is not None,
            f"head_lr_x{head_lr_scale:g}": head_lr_scale != 1,
            "lp_ft": head_epochs > 0,
        }
        self.variant = "+".join(name for name, used in changes.items() if used) or "ce"

    def forward(self, texts: str | Sequence[str], outputs: Collection[str] = ("logits",)) -> dict[str, Tensor]:
        """`logits`, or any poolings, of one batch of texts."""
        tokens = self.network.tokenize([texts] if isinstance(texts, str) else texts)
        if not tokens:
            raise UserError("There are no texts to classify. Give at least one.")
        return self.network(tokens, outputs)

    def batch_loss(self, batch: Batch) -> Tensor:
        values = self(batch["texts"], ["logits", "last_cls"])
        whole = self.global_batch(batch, values["logits"], values["last_cls"], batch["labels"])
        with torch.autocast(self.device.type, enabled=False):
            return self.loss(*whole)

    def batch_values(self, batch: Batch) -> Tensor:
        return self(batch["texts"])["logits"]

    def summarise(self, values: Tensor, labels: Tensor) -> dict[str, float]:
        return classification_metrics(values.argmax(1), labels) | {"loss": float(cross_entropy(values, labels))}

    @cached_property
    def pretrained(self) -> CachedEncoder:
        """The untouched backbone. It is no submodule, so it stays out of checkpoints and off the training device."""
        with torch.random.fork_rng(devices=[]):  # Loading draws weights for a new head.
            return CachedEncoder(Encoder(self.backbone, max_length=self.network.max_length).requires_grad_(False))

    def sources(self) -> dict[str, Source]:
        return {"pre": self.pretrained, "ft": self.network, "mc": DropoutPasses(self.network)}

    def recipe(self) -> dict[str, Any]:
        return (
            super().recipe()
            | {"classes": len(self.classes), "loss": describe(self.loss)}
            | {"recadam": self.recadam and asdict(self.recadam)}
        )

    def setup(self, stage: str) -> None:
        # Before DDP wraps the model, which then copies rank 0's head to all ranks.
        if stage == "fit" and self.head_epochs and self.trainer.max_epochs != 0:
            corpus = self.trainer.datamodule.corpus  # type: ignore[attr-defined]
            placement = placement_of(self.trainer)
            data = [
                (
                    self.pretrained.values(split.texts, ["last_cls"], placement, label)["last_cls"],
                    torch.tensor(split.labels),
                )
                for label, split in [
                    ("LP-FT, train (pre)", corpus.train),
                    ("LP-FT, validation (pre)", corpus.validation),
                ]
            ]
            metric = self.monitor[0].removeprefix("val/")
            train_head(self.network, self._head_weights(), data[0], data[1], self.head_epochs, metric)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [
            {"params": list(self.network.model.base_model.parameters()), "recall": self.recadam is not None},
            {"params": [*self._head_weights(), *self.loss.parameters()], "lr": self.lr * self.head_lr_scale},
        ]
        adam: dict[str, Any] = {
            "lr": self.lr,
            "betas": (0.9, 0.999),
            "eps": 1e-6,
            "weight_decay": 0,
            "fused": self.fuses,
        }
        return RecAdam(groups, self.recadam, **adam) if self.recadam else torch.optim.Adam(groups, **adam)

    def on_train_start(self) -> None:
        if self.recadam and (steps := self.trainer.estimated_stepping_batches) < self.recadam.midpoint:
            rank_zero_warn(
                f"RecAdam holds the encoder nearly still until step {self.recadam.midpoint}, and this run has only "
                f"{steps} steps. Lower model.recadam.midpoint, or train for longer."
            )

    def _head_weights(self) -> list[nn.Parameter]:
        """All that is not the encoder. BERT's pre-trained pooler counts as encoder."""
        encoder = set(self.network.model.base_model.parameters())
        return [weights for weights in self.network.parameters() if weights not in encoder]
