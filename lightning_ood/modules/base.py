"""What the callbacks ask of a module, and the steps that all modules share."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.utilities import AttributeDict
from torch import Tensor
from torch.optim import Optimizer

from lightning_ood.data.base import FILLER, BaseData, Batch
from lightning_ood.data.text import TextData
from lightning_ood.encoders.devices import without_cudnn_attention
from lightning_ood.encoders.passes import FeatureSource, Tokens
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pretrained import Pretrained, location
from lightning_ood.encoders.token_cache import TokenCache
from lightning_ood.errors import UserError
from lightning_ood.identity import describe_class
from lightning_ood.runs.directory import FORMAT, check_format
from lightning_ood.scoring.views import View

_REDUCED = {"bf16": "bfloat16", "16": "float16"}
_WORTH_COLLECTING = 10**7  # For fewer weights, a garbage collection is not worth its tenths of a second.
_BAR_STEPS = 10  # How often the progress bar gets the loss.
_VALIDATION_TEXTS = 512  # Validation batches are joined up to this size, and then cut as suits the device.


def placement_of(trainer: Trainer) -> Placement:
    precision = _REDUCED.get(str(trainer.precision).partition("-")[0], "float32")
    return Placement(trainer.strategy.root_device, precision, trainer.global_rank, trainer.world_size)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # Damage shows as any of many unrelated exceptions.
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"Cannot read the checkpoint {path}: {cause}. Restore it from a copy, or train again."
        ) from error
    check_format(checkpoint.get("lightning_ood", {}).get("format"), path)
    return checkpoint


class BaseModule(LightningModule, ABC):
    """Trains on global batches, and validates on whole splits, with any number of processes.

    Attributes:
        published: The paper's settings for this module. Any others are departures.
        monitor: The validation metric that selects the best checkpoint, and whether its `min` or `max` is best.
            With None, the final weights are kept.
        backbone: Empty for a model that starts from nothing.
        fine_tunes: Whether the Trainer has anything to do.
        epochs_done: With a fraction in the middle of an epoch.
    """

    published: ClassVar[dict[str, tuple[Any, ...]]]
    monitor: tuple[str, str] | None = None
    variant: str
    network: Any
    fine_tunes = True
    epochs_done: float = 0

    def __init__(self, backbone: str, lr: float) -> None:
        super().__init__()
        if not lr >= 0:
            raise UserError(f"The model's lr is {lr}. Give a rate of at least 0, such as 2e-5.")
        self.backbone = backbone
        self.lr = lr
        self._training_tokens = TokenCache()
        self._logged_epoch = -1
        self._waiting: list[Batch] = []
        self._seen: list[tuple[Tensor, Tensor]] = []

    @abstractmethod
    def inputs_of(self, batch: Batch) -> Sequence[Any]:
        """Return the batch's texts, or its pairs of texts."""

    @abstractmethod
    def tokenize(self, inputs: Sequence[Any]) -> Tokens:
        """Return the token ids that the network takes."""

    def training_inputs(self, data: BaseData) -> Sequence[Any]:
        """Return every input whose tokens `batch_loss` will need."""
        return data.split("train").texts

    def training_tokens(self, inputs: Sequence[Any]) -> Tokens:
        """Return what `tokenize` would, from the tokens that were prepared before the first step."""
        return self._training_tokens.of(inputs, self.tokenize)

    @abstractmethod
    def batch_loss(self, batch: Batch) -> Tensor:
        """Return the loss of the global batch, whose gradient is right once DDP has averaged it over the ranks."""

    @abstractmethod
    def values(self, inputs: Sequence[Any], placement: Placement) -> Tensor:
        """Return the model's output for each text or pair, on the CPU. `summarise` reads it."""

    @abstractmethod
    def summarise(self, values: Tensor, labels: Tensor) -> dict[str, float]:
        """Return the metrics of a whole split, from what `values` gave for it."""

    @abstractmethod
    def predictions(self, values: Tensor) -> dict[str, Any]:
        """Return what `predict_step` gives, as named columns, from what `values` gave."""

    @abstractmethod
    def inputs_to_predict(self, batch: Any) -> Sequence[Any]:
        """Return the texts or pairs of a batch that comes from a user's own loader."""

    @property
    def hparams_initial(self) -> AttributeDict:
        """What Lightning sends to the loggers. The classes' names are the user's data, so it has only their number."""
        given = super().hparams_initial
        return AttributeDict({key: len(value) if key == "classes" else value for key, value in given.items()})

    def default_epochs(self, rows: int) -> int | None:
        """Return how long to train on so many rows, if the module has a rule for that."""
        return None

    def origins(self) -> dict[str, dict[str, str]]:
        """Return each loaded model's location and hashes, under the name of the option that chose it."""
        return {"backbone": {"location": location(self.backbone), **self.network.content}} if self.backbone else {}

    def recipe(self) -> dict[str, Any]:
        """Return the settings that affect the result. The backbone is given by its hash, not by its name or path."""
        given = {key: value for key, value in self.hparams.items() if not key.startswith("_")}
        given |= {"backbone": self.network.fingerprint} if self.backbone else {}
        return describe_class(type(self), vars(self)) | given | {"lr": self.lr}

    @property
    def fuses(self) -> bool:
        """Whether to use the fused optimiser. With float16 it unscales gradients itself, too late for clipping."""
        refused = self.trainer.precision == "16-mixed" and bool(self.trainer.gradient_clip_val)
        return self.device.type in ("cpu", "cuda") and not refused

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning refuses to clip for a fused optimiser under autocast, though bfloat16 has nothing to unscale."""
        plugin = self.trainer.precision_plugin
        if not (gradient_clip_val and self.trainer.precision == "bf16-mixed"):
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif gradient_clip_algorithm == "value":
            plugin.clip_grad_by_value(optimizer, gradient_clip_val)
        else:
            plugin.clip_grad_by_norm(optimizer, gradient_clip_val)

    def global_batch(self, batch: Batch, *shares: Tensor) -> list[Tensor]:
        """Join the per-text tensors of all ranks. This rank's rows get gradient, scaled to undo DDP's mean."""
        placement = placement_of(self.trainer)
        if placement.world_size == 1:
            return list(shares)
        joined = []
        for share in shares:
            mine = share[: batch["counts"][placement.rank]]
            parts = placement.gather_rows(mine, batch["counts"])
            parts[placement.rank] = mine.detach() + (mine - mine.detach()) * placement.world_size
            joined.append(torch.cat(parts))
        return joined

    def on_train_start(self) -> None:
        self._logged_epoch = -1
        # An earlier Trainer holds twice its model's size in Adam's state, and is freed only by a full collection.
        if sum(weights.numel() for weights in self.parameters()) > _WORTH_COLLECTING:
            gc.collect()
        if isinstance(data := self.trainer.datamodule, BaseData):  # type: ignore[attr-defined]
            label = "Tokenising" if self.trainer.is_global_zero else ""
            self._training_tokens.fill(self.training_inputs(data), self.tokenize, label)

    def on_train_end(self) -> None:
        self._training_tokens = TokenCache()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Nothing here waits for the device, except to show the loss every few steps."""
        if not isinstance(batch, Mapping):
            raise UserError("This module trains on the package's DataModules. For lists, use ListData(texts, labels).")
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            # Lightning would keep the last step's gradients until the activations are at their largest.
            for optimiser in self.trainer.optimizers:
                optimiser.zero_grad()
        with without_cudnn_attention():
            loss = self.batch_loss(batch)
        self.log("train/loss", loss, batch_size=1)
        if self.trainer.progress_bar_callback and batch_idx % _BAR_STEPS == 0:
            self.trainer.progress_bar_metrics["train/loss"] = loss.item()
        if self.current_epoch != self._logged_epoch:  # Lightning repeats the value in each row, and logging is slow.
            self._logged_epoch = self.current_epoch
            # Epochs count from 1 in the logs, which leaves 0 for the model before training.
            self.log("epoch", float(self.current_epoch + 1), batch_size=1)
        done = round(self.current_epoch + (batch_idx + 1) / self.trainer.num_training_batches, 6)
        self.epochs_done = int(done) if done.is_integer() else done
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if batch["rows"][0] != FILLER:
            self._waiting.append(batch)
        if sum(len(each["rows"]) for each in self._waiting) >= _VALIDATION_TEXTS:
            self._validate_waiting()

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, Any]:
        """Return columns with a row for each text or pair. A batch of our DataModules also gets its `rows`."""
        is_ours = isinstance(batch, dict) and "counts" in batch
        inputs = self.inputs_of(batch) if is_ours else self.inputs_to_predict(batch)
        alone = replace(placement_of(self.trainer), rank=0, world_size=1)
        values = self.values(inputs, alone)
        if not is_ours:
            return self.predictions(values)
        is_real = batch["rows"] != FILLER
        return {"rows": batch["rows"][is_real].tolist(), **self.predictions(values[torch.from_numpy(is_real)])}

    def on_validation_epoch_end(self) -> None:
        self._log_summary("val")
        if self.trainer.state.fn == "fit":
            self.log("epoch", float(self.epochs_done), batch_size=1)

    def on_test_epoch_end(self) -> None:
        self._log_summary("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault("lightning_ood", {}).update(format=FORMAT, epochs=self.epochs_done)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.epochs_done = checkpoint["lightning_ood"]["epochs"]

    def _validate_waiting(self) -> None:
        batches, self._waiting = self._waiting, []
        if batches:
            alone = replace(placement_of(self.trainer), rank=0, world_size=1)  # They are this rank's share already.
            values = self.values([each for batch in batches for each in self.inputs_of(batch)], alone)
            self._seen.append((values, torch.cat([batch["labels"] for batch in batches]).cpu()))

    def _log_summary(self, stage: str) -> None:
        self._validate_waiting()
        # This is the only exchange between ranks in validation. Every rank gets the same figures.
        batches = [batch for share in placement_of(self.trainer).gather(self._seen) for batch in share]
        self._seen = []
        values, labels = (torch.cat(column) for column in zip(*batches, strict=True))
        for name, value in self.summarise(values, labels).items():
            self.log(f"{stage}/{name}", value, prog_bar=f"{stage}/{name}" == (self.monitor or ["val/loss"])[0])


class TextModule(BaseModule):
    """A fine-tuned Hugging Face model, whose sources of per-text values feed the detectors.

    Attributes:
        source_names: The keys of `sources()`.
        main_view: What `summarise` reads on the test split.
        ready: Whether the module has its main view without a step of the Trainer.
    """

    source_names: ClassVar[tuple[str, ...]]
    main_view: ClassVar[View]
    monitor: tuple[str, str]
    network: Pretrained
    ready = False

    @abstractmethod
    def sources(self) -> dict[str, FeatureSource]:
        """Return the sources of features, by name. Each uses the weights as they are at the moment when it is asked."""

    def inputs_of(self, batch: Batch) -> Sequence[str]:
        return batch["texts"]

    def inputs_to_predict(self, batch: Any) -> Sequence[str]:
        texts = batch.get("texts", batch.get("text")) if isinstance(batch, Mapping) else batch
        texts = [texts] if isinstance(texts, str) else texts
        if isinstance(texts, list | tuple) and texts and isinstance(texts[0], list | tuple):
            texts = texts[0] if len(texts) <= 2 else None  # A loader collates rows of (text, label) into two columns.
        if not isinstance(texts, Iterable) or not all(isinstance(text, str) for text in texts):
            raise UserError(
                "A batch must be a list of texts, the two columns (texts, labels), or a dict with the key `text`."
            )
        return list(texts)

    def tokenize(self, inputs: Sequence[str]) -> Tokens:
        return self.network.tokenize(inputs)

    def values(self, inputs: Sequence[str], placement: Placement) -> Tensor:
        output = self.main_view.output
        return cast(FeatureSource, self.network).values(inputs, [output], placement)[output]

    def align(self, data: TextData) -> None:
        """Bring the data's classes into line with the module's."""

    def has_own_encoder(self, trained: bool) -> bool:
        """Whether `ft` views differ from `pre` views. `trained` says whether the Trainer takes any steps."""
        return trained

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"max_length": self.network.max_length}


def read_matching_checkpoint(module: BaseModule, path: Path) -> dict[str, Any]:
    """Read the checkpoint at `path`, and check that its weights fit `module`."""
    checkpoint = read_checkpoint(path)
    saved, own = (
        {key: value.shape for key, value in state.items()} for state in (checkpoint["state_dict"], module.state_dict())
    )
    if saved != own or checkpoint["hyper_parameters"].get("classes") != module.hparams.get("classes"):
        raise UserError(f"{path} is from another model or other classes than this config's. Use its run's config.yaml.")
    return checkpoint
