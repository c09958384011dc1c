"""The classifier, with the GNOME paper's recipe as its defaults."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from pytorch_lightning.utilities import rank_zero_warn
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR
from tqdm.auto import trange

from lightning_ood.corpus.examples import with_classes
from lightning_ood.corpus.splits import Corpus
from lightning_ood.data.base import Batch
from lightning_ood.data.text import TextData
from lightning_ood.encoders.adapters import LoRA
from lightning_ood.encoders.batches import HEADS
from lightning_ood.encoders.cache import CachedEncoder
from lightning_ood.encoders.devices import without_autocast
from lightning_ood.encoders.huggingface import DropoutPasses, HuggingFaceEncoder
from lightning_ood.encoders.passes import FeatureSource
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pooling import HEAD_POOLING, POOLINGS
from lightning_ood.encoders.pretrained import load_config, location
from lightning_ood.errors import UserError, unknown
from lightning_ood.files import digest
from lightning_ood.heads import CosineHead, LinearHead
from lightning_ood.identity import describe
from lightning_ood.losses import LOSSES, CosineMargin, KNNContrastive, Loss
from lightning_ood.metrics.functional import classification_metrics
from lightning_ood.modules.base import TextModule, placement_of
from lightning_ood.optim import RecAdam, Recall
from lightning_ood.scoring.views import LOGITS
from lightning_ood.selection import BestWeights

_LOSSES = LOSSES | {"knncl": KNNContrastive, "prototype": CosineMargin}
_HEAD_RATE, _HEAD_BATCH_SIZE = 1e-3, 64  # For the first stage of LP-FT.


class Classifier(TextModule):
    """Fine-tunes a Hugging Face encoder or decoder with Adam at a constant rate, without warm-up or weight decay.

    Args:
        classes: The name of each class. The command takes them from the data. With none, nothing is trained.
        backbone: The name of a model on huggingface.co, or a folder written by `save_pretrained`.
        lr: The learning rate. Null takes 1e-4 for an encoder of width 384, and a quarter of it for one twice as wide.
        max_length: Texts are cut at this many tokens, special ones included, or at the model's limit if that is less.
        loss: `ce`, `scl`, `margin`, `knncl`, or the `class_path` of a `Loss`, whose settings you can then change. Or
            `prototype`, a short recipe that keeps the encoder's embedding useful, with a rate that falls to zero.
            Null is `prototype` where the command builds the default guard for your own data, and otherwise `ce`.
        select_by: The validation metric that picks the best epoch. The earlier epoch wins a tie.
        head_lr_scale: The head learns this many times as fast as the encoder.
        head_epochs: LP-FT: first train the head alone on the frozen encoder, for at most this many epochs.
        recadam: Train with RecAdam, with these settings. `{}` gives the GNOME authors'.
        freeze_encoder: Leave the encoder as it is, and fit a linear head on its features. One class implies this.
            With null, the command decides from the data where it builds the default guard, and otherwise fine-tunes.
        classifier: A Hugging Face classifier that is fine-tuned already, with `backbone` as its base. It is not
            trained, and keeps its own classes.
        compile: Put the encoder's blocks through `torch.compile`, which takes a minute or so before the first step.
        lora: Train only the head and low-rank adapters, with these settings. `{}` gives the usual. It needs `peft`.
        dtype: Load the weights below the head in 16 bits, where they are not trained: with `lora` or `freeze_encoder`.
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
        "lora": (None,),
        "dtype": (None,),
        "recadam": (None, asdict(Recall())),
        "loss": tuple(describe(loss()) for loss in LOSSES.values()),
    }
    network: HuggingFaceEncoder

    def __init__(
        self,
        classes: list[str],
        backbone: str = "FacebookAI/roberta-base",
        lr: float | None = 2e-5,
        max_length: int = 512,
        loss: Literal["ce", "scl", "margin", "knncl", "prototype"] | Loss | None = "ce",
        select_by: Literal["accuracy", "macro_f1", "loss"] = "accuracy",
        head_lr_scale: float = 1.0,
        head_epochs: int = 0,
        recadam: Recall | None = None,
        freeze_encoder: bool | None = False,
        classifier: str | None = None,
        compile: bool = False,
        lora: LoRA | None = None,
        dtype: Literal["bfloat16", "float16"] | None = None,
    ) -> None:
        super().__init__(backbone, _rate_for(backbone) if lr is None else lr)
        if isinstance(loss, str) and loss not in _LOSSES:
            raise unknown("loss", loss, _LOSSES)
        if head_lr_scale < 0 or head_epochs < 0:
            raise UserError("model.head_lr_scale and model.head_epochs cannot be negative.")
        if recadam and self.lr * recadam.strength > 1:
            raise UserError(
                f"RecAdam's pull, lr × strength, is {self.lr * recadam.strength:g}. Above 1 it overshoots the "
                "pre-trained weights. Lower model.lr or model.recadam.strength."
            )
        if loss == "prototype" and (recadam or head_epochs):
            raise UserError("The loss `prototype` has a recipe of its own. Leave out model.recadam and head_epochs.")
        if lora is not None and (recadam or head_epochs or loss == "prototype"):
            raise UserError("LoRA takes neither recadam, head_epochs nor the loss `prototype`. Try --model.loss ce.")
        if dtype not in (None, "bfloat16", "float16"):
            raise unknown("dtype", dtype, ["bfloat16", "float16"])
        if dtype and (classifier or not (lora is not None or freeze_encoder)):
            raise UserError(
                "model.dtype goes with model.lora or model.freeze_encoder, since 16 bits lose small steps of training. "
                "To compute in 16 bits, use --trainer.precision bf16-mixed."
            )
        lora = None if lora is None else LoRA.of(lora)
        self.save_hyperparameters()
        self.hparams["lora"] = lora and asdict(lora)
        for name in ("loss", "recadam"):  # Objects given from Python would keep checkpoints from loading safely.
            if isinstance(self.hparams.get(name), Loss | Recall):
                del self.hparams[name]
        self.classifier = classifier
        self.fine_tunes = not classifier and not freeze_encoder and len(classes) > 1
        self.ready = bool(classifier or classes) and not self.fine_tunes
        if classifier:
            self.network = HuggingFaceEncoder.of_classifier(classifier, max_length)
        else:
            self.network = HuggingFaceEncoder(backbone, len(classes) if self.fine_tunes else 2, max_length, dtype)
            if self.ready:
                self.network.linear = LinearHead(self.network.model.config.hidden_size, len(classes))
            elif self.fine_tunes and loss == "prototype":
                self._use_prototypes(len(classes))
        if lora and self.fine_tunes:
            self.network.adapt(lora)
        if compile:
            self.network.compile_blocks()
        self.classes = self.network.own_classes if classifier else classes
        if head_epochs and not self.network.packs:
            raise UserError(
                f"LP-FT needs a backbone of type {', '.join(HEADS)}. Set model.head_epochs to 0 for {backbone}."
            )
        self.loss = loss if isinstance(loss, Loss) else _LOSSES[loss or "ce"]()
        if isinstance(self.loss, KNNContrastive):
            self.loss.start_queue(self.network.model.config.hidden_size)
        self.head_lr_scale = head_lr_scale
        self.head_epochs = head_epochs
        self.recadam = recadam
        self.monitor = (f"val/{select_by}", "min" if select_by == "loss" else "max")
        changes = {
            self.loss.name: self.loss.name != "ce",
            "recadam": recadam is not None,
            f"head_lr_x{head_lr_scale:g}": head_lr_scale != 1,
            "lp_ft": head_epochs > 0,
            "lora": lora is not None,
        }
        self.variant = "+".join(name for name, used in changes.items() if used) or "ce"
        if not self.fine_tunes:
            kind = "given" if classifier else "frozen" if classes else "unlabelled"
            if self.variant != "ce":
                raise UserError(f"{self.variant} changes fine-tuning, which a {kind} model skips. Leave one out.")
            self.variant = kind

    def with_arguments(self, changes: dict[str, Any]) -> "Classifier":
        """Return a new classifier with some other arguments."""
        given = {key: value for key, value in self.hparams.items() if not key.startswith("_")}
        loss = given["loss"] if isinstance(given.get("loss", self.loss), str | None) else self.loss
        arguments: dict[str, Any] = given | {"loss": loss, "recadam": self.recadam} | changes
        return type(self)(**arguments)

    def _use_prototypes(self, classes: int) -> None:
        """Put a cosine head in the place of the model's own. The embedding table stays as it is."""
        base = self.network.model.base_model
        self.network.model.requires_grad_(False)
        for name, part in base.named_children():
            part.requires_grad_(name not in ("embeddings", "pooler", "shared"))
        self.network.linear = CosineHead(self.network.model.config.hidden_size, classes)

    def default_epochs(self, rows: int) -> int | None:
        """With prototypes, about three epochs, but 1,600 to 4,800 rows in all, and at least one epoch."""
        return max(1, round(min(max(3 * rows, 1600), 4800) / rows)) if isinstance(self.loss, CosineMargin) else None

    def forward(self, texts: str | Sequence[str], outputs: Collection[str] = ("logits",)) -> dict[str, Tensor]:
        """Return the `logits` of one batch of texts, or any poolings that `outputs` names."""
        tokens = self.network.tokenize([texts] if isinstance(texts, str) else texts)
        if not tokens:
            raise UserError("There are no texts to classify. Give at least one.")
        return self.network(tokens, outputs)

    def batch_loss(self, batch: Batch) -> Tensor:
        values = self.network(self.training_tokens(batch["texts"]), ["logits", "last_cls"])
        whole = self.global_batch(batch, values["logits"], values["last_cls"], batch["labels"])
        with without_autocast(self.device):
            return self.loss(*whole)

    def summarise(self, values: Tensor, labels: Tensor) -> dict[str, float]:
        return classification_metrics(values.argmax(1), labels) | {"loss": float(cross_entropy(values, labels))}

    def predictions(self, values: Tensor) -> dict[str, Any]:
        if not self.classes:
            raise UserError("This model has no classes to predict. Use its guard, as `lightning score` does.")
        confidence, positions = values.softmax(1).max(1)
        return {
            "prediction": [self.classes[at] for at in positions.tolist()],
            "confidence": confidence,
            "logits": values,
        }

    @cached_property
    def pretrained(self) -> CachedEncoder:
        """The untouched backbone. It is no submodule, so it takes no room in checkpoints or on the training device."""
        if not self.fine_tunes and not self.classifier:
            return CachedEncoder(self.network)
        if self.network.lora:
            return CachedEncoder(self.network.unadapted())
        with torch.random.fork_rng(devices=[]):  # Loading draws weights for a new head.
            # It keeps `requires_grad`, without which autocast would convert its weights again for every batch.
            return CachedEncoder(HuggingFaceEncoder(self.backbone, max_length=self.network.max_length))

    def has_own_encoder(self, trained: bool) -> bool:
        return trained or bool(self.classifier)

    def sources(self) -> dict[str, FeatureSource]:
        """Return the sources. An encoder that serves as both `pre` and `ft` is one object, so that it runs once."""
        pre: FeatureSource = self.pretrained
        ft: FeatureSource = self.network if self.fine_tunes or self.classifier else self.pretrained
        if self.classifier and self.pretrained.encoder.fingerprint == self.network.fingerprint:
            pre = ft
        return {"pre": pre, "ft": ft, "mc": DropoutPasses(self.network)}

    def encoders(self, trained: bool) -> dict[str, HuggingFaceEncoder]:
        """Return the encoders that a guard stores."""
        pre = self.network if self.sources()["pre"] is self.network else self.pretrained.encoder
        return {"pre": pre, "ft": self.network if trained or self.ready else pre}

    def align(self, data: TextData) -> None:
        corpus, own = data.corpus, list(self.classes)
        if self.classifier:
            data.corpus = with_classes(corpus, own)
        elif corpus.classes and corpus.classes != own and set(corpus.classes) <= set(own):
            data.corpus = replace(with_classes(corpus, own), origin=replace(corpus.origin, labels=None))
        elif own and len(corpus.classes) > len(own):
            raise UserError(
                f"The data has {len(corpus.classes)} classes, and the model {len(own)}. Give it data.classes."
            )

    def origins(self) -> dict[str, dict[str, str]]:
        if not self.classifier:
            return super().origins()
        models = {"backbone": (self.backbone, self.pretrained.encoder), "classifier": (self.classifier, self.network)}
        return {key: {"location": location(name), **model.content} for key, (name, model) in models.items()}

    def recipe(self) -> dict[str, Any]:
        recipe = super().recipe() | {
            "classes": len(self.classes),
            "loss": describe(self.loss),
            "recadam": self.recadam and asdict(self.recadam),
        }
        recipe.pop("compile", None)  # Like the device, it changes only rounding and random numbers.
        recipe = {key: value for key, value in recipe.items() if value or key not in ("lora", "dtype")}
        if self.classifier:
            given = digest([self.network.fingerprint, [weights.tolist() for weights in self._head_weights()]])
            recipe |= {"backbone": self.pretrained.encoder.fingerprint, "classifier": given}
        return recipe

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, TextData):
            self.align(data)
            if stage in ("validate", "test") and not data.corpus.test.labels:
                raise UserError(f"{stage} measures accuracy, and this run's data has no labels. Use `score` instead.")
        if self.network.dtype_name and str(self.trainer.precision).endswith("16-true"):
            raise UserError(
                "With model.dtype, this precision would round the adapters too. Use bf16-mixed or 16-mixed."
            )
        if (
            stage == "fit"
            and self.fine_tunes
            and self.network.dtype_name == "float16"
            and self.trainer.precision != "16-mixed"
        ):
            rank_zero_warn("Gradients can underflow in float16 unless the Trainer's precision is 16-mixed.")
        if stage == "fit" and not self.fine_tunes and self.trainer.max_epochs != 0:
            raise UserError(f"A {self.variant} model is not fine-tuned. Give the Trainer max_epochs=0.")
        # Before DDP wraps the model, which then copies rank 0's head to all ranks.
        if stage == "fit" and (self.network.linear is not None or (self.head_epochs and self.trainer.max_epochs != 0)):
            self.fit_head(data.corpus, placement_of(self.trainer))

    def fit_head(self, corpus: Corpus, placement: Placement) -> None:
        """Train the head on pre-trained features: all of a frozen model's training, or LP-FT's first stage."""
        linear = self.network.linear

        def examples(name: str) -> tuple[Tensor, Tensor]:
            split = corpus.splits[name]
            # All poolings, so that whatever the detectors read later is in the cache.
            values = self.pretrained.values(split.texts, POOLINGS, placement, f"Encoding {name} (pre)")
            return values["last_cls" if linear is None else HEAD_POOLING], torch.tensor(split.labels)

        train, validation = examples("train"), examples("validation")
        if linear is None:
            self._train_head_alone(train, validation)
        else:
            linear.fit(train, validation)

    def _train_head_alone(self, train: tuple[Tensor, Tensor], validation: tuple[Tensor, Tensor]) -> None:
        """The first stage of LP-FT (Kumar et al., 2022), on `last_cls` features and labels. It keeps the best epoch."""
        head = self._head_weights()
        optimiser, best = torch.optim.Adam(head, lr=_HEAD_RATE), BestWeights(nn.ParameterList(head))
        features, labels = (tensor.to(head[0].device) for tensor in train)
        for _ in trange(self.head_epochs, desc="LP-FT, head", delay=1, disable=self.global_rank > 0):
            self.network.train()
            for rows in torch.randperm(len(labels)).split(_HEAD_BATCH_SIZE):
                cross_entropy(self.network.head(features[rows].to(head[0].dtype)), labels[rows]).backward(inputs=head)
                optimiser.step()
                optimiser.zero_grad()
            with torch.no_grad():
                best.offer(self._quality(self.network.eval().head(validation[0].to(head[0])), validation[1]))
        best.restore()
        self.network.train()

    def _quality(self, logits: Tensor, labels: Tensor) -> float:
        """Return the metric that selects the best epoch, with its sign such that higher is better."""
        key, mode = self.monitor
        return self.summarise(logits.float().cpu(), labels)[key.removeprefix("val/")] * (1 if mode == "max" else -1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if isinstance(head := self.network.linear, CosineHead):
            return self._prototype_optimiser(head)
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

    def _prototype_optimiser(self, head: CosineHead) -> OptimizerLRScheduler:
        encoder = [weights for weights in self.network.model.parameters() if weights.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": encoder},
            {"params": list(head.parameters()), "lr": 10 * self.lr * self.head_lr_scale},
        ]
        optimiser = torch.optim.AdamW(groups, lr=self.lr, fused=self.fuses)
        steps = self.trainer.estimated_stepping_batches
        schedule = LambdaLR(optimiser, lambda step: max(min((step + 1) / 5, 1 - step / steps), 0))
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.recadam and (steps := self.trainer.estimated_stepping_batches) < self.recadam.midpoint:
            rank_zero_warn(
                f"RecAdam holds the encoder nearly still until step {self.recadam.midpoint}, and this run has only "
                f"{steps} steps. Lower model.recadam.midpoint, or train for longer."
            )

    def _head_weights(self) -> list[nn.Parameter]:
        """Return all weights outside the encoder. BERT's pre-trained pooler counts as part of the encoder."""
        encoder = set(self.network.model.base_model.parameters())
        return [weights for weights in self.network.parameters() if weights not in encoder]


def _rate_for(backbone: str) -> float:
    """Narrow encoders need a high rate to learn in a few hundred steps, and wide ones diverge at it."""
    return float(min(1e-4 * (384 / load_config(backbone).hidden_size) ** 2, 3e-3))
