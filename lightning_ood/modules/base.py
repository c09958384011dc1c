"""What the callbacks ask of a module, and the steps that all modules share."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ood.data.base import Batch
from lightning_ood.data.datamodule import BenchmarkData
from lightning_ood.data.sampler import FILLER
from lightning_ood.encoding.passes import Source
from lightning_ood.encoding.placement import Placement
from lightning_ood.encoding.pretrained import Pretrained, location
from lightning_ood.errors import UserError
from lightning_ood.identity import describe_class
from lightning_ood.runs.directory import FORMAT, check_format
from lightning_ood.scoring.views import View

_REDUCED = {"bf16": "bfloat16", "16": "float16"}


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
        self._seen: list[tuple[Tensor, Tensor]] = []

    @abstractmethod
    def batch_loss(self, batch: Batch) -> Tensor:
        """The loss of the global batch, whose gradient is right once DDP has averaged it over the ranks."""

    @abstractmethod
    def batch_values(self, batch: Batch) -> Tensor:
        """What `summarise` reads, for each text in this rank's share."""

    @abstractmethod
    def summarise(self, values: Tensor, labels: Tensor) -> dict[str, float]:
        """Metrics of a whole split from those values."""

    def origins(self) -> dict[str, dict[str, str]]:
        """Where each loaded model is, and what it held, by the name of its option."""
        return {"backbone": {"location": location(self.backbone), **self.network.content}} if self.backbone else {}

    def recipe(self) -> dict[str, Any]:
        """What shapes the result. The backbone goes by its content, since a name or path says little."""
        given = {key: value for key, value in self.hparams.items() if not key.startswith("_")}
        given |= {"backbone": self.network.fingerprint} if self.backbone else {}
        return describe_class(type(self)) | given | {"lr": self.lr}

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
        """Per-text tensors of all ranks, joined. Gradient flows to this rank's rows, scaled to undo DDP's mean."""
        placement = placement_of(self.trainer)
        if placement.world_size == 1:
            return list(shares)
        real = [share[batch["rows"] != FILLER] for share in shares]
        everyone = placement.gather([share.detach().cpu() for share in real])
        joined = []
        for column, mine in enumerate(real):
            parts = [other[column].to(mine.device) for other in everyone]
            parts[placement.rank] = mine.detach() + (mine - mine.detach()) * placement.world_size
            joined.append(torch.cat(parts))
        return joined

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.batch_loss(batch)
        self.log("train/loss", loss, prog_bar=True, batch_size=1)
        # Epochs count from 1 in the logs, which leaves 0 for the model before training.
        self.log("epoch", float(self.current_epoch + 1), batch_size=1)
        done = round(self.current_epoch + (batch_idx + 1) / self.trainer.num_training_batches, 6)
        self.epochs_done = int(done) if done.is_integer() else done
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        real = batch["rows"] != FILLER
        self._seen.append((self.batch_values(batch)[real].cpu(), batch["labels"][real].cpu()))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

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

    def _log_summary(self, stage: str) -> None:
        # Ranks meet once, here, and every rank gets the same figures.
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
    def sources(self) -> dict[str, Source]:
        """What this module can say about texts, with its weights as they are when a source is asked."""

    def align(self, data: BenchmarkData) -> None:
        """Bring the data's classes into line with the module's."""

    def has_own_encoder(self, trained: bool) -> bool:
        """Whether `ft` views say more than `pre` views do, given whether the Trainer takes steps."""
        return trained

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"max_length": self.network.max_length}


def check_fits(module: BaseModule, path: Path) -> dict[str, Any]:
    """The checkpoint at `path`, if it holds weights for `module`."""
    checkpoint = read_checkpoint(path)
    saved, own = (
        {key: value.shape for key, value in state.items()} for state in (checkpoint["state_dict"], module.state_dict())
    )
    if saved != own or checkpoint["hyper_parameters"].get("classes") != module.hparams.get("classes"):
        raise UserError(f"{path} is from another model or other classes than this config's. Use its run's config.yaml.")
    return checkpoint
