"""The LightningModules for sentence pairs: GAPX's generators and classifier, and the paper's baselines."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_ood.data.base import BaseData, Batch
from lightning_ood.data.pairs import PairData
from lightning_ood.encoders.devices import on_device
from lightning_ood.encoders.pairs import (
    Conditional,
    CountsCosine,
    CrossEncoder,
    Joint,
    PairModel,
    Recurrent,
    Seq2Seq,
    unpacked,
)
from lightning_ood.encoders.passes import Tokens
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError, unknown
from lightning_ood.metrics.functional import auroc, classification_metrics
from lightning_ood.modules.base import BaseModule
from lightning_ood.texts import Pair

PAPER: dict[str, tuple[Any, ...]] = {"batch_size": (32,), "gradient_clip_val": (None,)}


def pair_metrics(scores: NDArray[np.float64], labels: Sequence[int]) -> dict[str, float]:
    """Return accuracy and macro F1 of `scores > 0`, and AUROC if both classes occur."""
    if not np.isfinite(scores).all():
        raise UserError("The model's values are not numbers, so its training has diverged. Give a lower `lr`.")
    truth = np.array(labels, dtype=bool)
    metrics = classification_metrics(torch.from_numpy(scores > 0), torch.from_numpy(truth))
    return metrics | ({"auroc": auroc(scores[~truth], scores[truth])} if 0 < truth.sum() < len(truth) else {})


class PairModule(BaseModule):
    """Trains a pair model with Adam at a constant rate and keeps the final weights. By default it predicts a logit.

    Attributes:
        variant: Also names the column of this module's values.
        label: The one class that it is trained on, or None for both.
    """

    published: ClassVar = PAPER
    network: PairModel
    label: int | None = None

    def inputs_of(self, batch: Batch) -> Sequence[Pair]:
        return batch["pairs"]

    def inputs_to_predict(self, batch: Any) -> Sequence[Pair]:
        columns = [batch.get("text1"), batch.get("text2")] if isinstance(batch, Mapping) else batch
        if len(columns) not in (2, 3) or not all(
            isinstance(each, list | tuple) and isinstance(each[0], str) for each in columns[:2]
        ):
            raise UserError(
                "A batch must be two columns of texts, as a DataLoader makes of pairs, or have `text1` and `text2`."
            )
        return list(zip(*columns[:2], strict=True))

    def predictions(self, values: Tensor) -> dict[str, Any]:
        return {"prediction": (values > 0).long(), "logits": values}

    def tokenize(self, inputs: Sequence[Pair]) -> Tokens:
        return self.network.rows(inputs)

    def training_inputs(self, data: BaseData) -> Sequence[Pair]:
        return cast(PairData, data).split("train").pairs

    def batch_loss(self, batch: Batch) -> Tensor:
        logits, labels = self.global_batch(batch, self.network(self.training_tokens(batch["pairs"])), batch["labels"])
        return binary_cross_entropy_with_logits(logits, labels.float())

    def values(self, inputs: Sequence[Pair], placement: Placement) -> Tensor:
        return self.network.values(inputs, placement)

    def summarise(self, values: Tensor, labels: Tensor) -> dict[str, float]:
        loss = binary_cross_entropy_with_logits(values, labels.to(values))
        return pair_metrics(values.numpy(), labels.tolist()) | {"loss": float(loss)}

    def setup(self, stage: str) -> None:
        if isinstance(data := self.trainer.datamodule, PairData):  # type: ignore[attr-defined]
            data.label = self.label

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr, fused=self.fuses)


_ROLE_LABELS = {"positive": 1, "negative": 0, "distribution": None}


class Generator(PairModule):
    """Fine-tunes BART with teacher forcing (Zhou et al., 2022). The loss is the mean over a batch's real tokens.

    Args:
        role: `positive` learns the second sentence from the first on paraphrases, and `negative` on the other pairs.
            `distribution` learns all pairs, joined, from an empty text.
        backbone: The name of a BART model on huggingface.co, or a folder written by `save_pretrained`.
        lr: The learning rate.
        max_length: Tokens kept of a sentence, special ones included. A joined pair gets twice as many.
        both_orders: Also learn the first sentence from the second. Scoring always takes both.
    """

    published: ClassVar = PAPER | {
        "backbone": ("bart-base",),
        "lr": (2e-5,),
        "max_length": (40,),
        "both_orders": (False,),
    }
    network: Seq2Seq

    def __init__(
        self,
        role: Literal["positive", "negative", "distribution"] = "positive",
        backbone: str = "facebook/bart-base",
        lr: float = 2e-5,
        max_length: int = 40,
        both_orders: bool = False,
    ) -> None:
        super().__init__(backbone, lr)
        if role not in _ROLE_LABELS:
            raise unknown("role", role, _ROLE_LABELS)
        self.save_hyperparameters()
        self.hparams.pop("vocabulary", None)  # LightningCLI adds this linked argument even if it is not taken.
        self.variant, self.label = role, _ROLE_LABELS[role]
        self.network = Joint(backbone, 2 * max_length) if self.label is None else Conditional(backbone, max_length)
        self.both_orders = both_orders and self.label is not None

    def training_inputs(self, data: BaseData) -> Sequence[Pair]:
        return self._with_reversed(super().training_inputs(data))

    def predictions(self, values: Tensor) -> dict[str, Any]:
        return {"loss": values}

    def _with_reversed(self, pairs: Sequence[Pair]) -> list[Pair]:
        return [*pairs, *((b, a) for a, b in pairs if self.both_orders)]

    def batch_loss(self, batch: Batch) -> Tensor:
        pairs = batch["pairs"]
        rows = self.training_tokens(self._with_reversed(pairs))
        counts = on_device(torch.tensor(list(map(len, unpacked(rows)[1]))), self.device)
        by_pair = (values.view(-1, len(pairs)).sum(0) for values in (self.network(rows) * counts, counts))
        totals, counts = self.global_batch(batch, *by_pair)
        return totals.sum() / counts.sum()

    def summarise(self, values: Tensor, labels: Tensor) -> dict[str, float]:
        """Return the mean loss and, for a model of one class, its AUROC. The positive model's is that of OODP."""
        ranking = {} if self.label is None else pair_metrics(values.numpy() * (-1) ** self.label, labels.tolist())
        return {"loss": float(values.mean())} | {key: ranking[key] for key in ranking.keys() & {"auroc"}}


class PairClassifier(PairModule):
    """Fine-tunes a transformer on the joined pair, under one linear layer.

    Args:
        backbone: A text encoder or a BART model, by its name on huggingface.co or as a folder.
        lr: The learning rate.
        max_length: Tokens kept of a joined pair, special ones included.
    """

    variant = "classifier"
    published: ClassVar = PAPER | {
        "backbone": ("roberta-base", "bert-base-uncased", "bart-base"),
        "lr": (2e-5,),
        "max_length": (80,),
    }
    network: CrossEncoder

    def __init__(self, backbone: str = "FacebookAI/roberta-base", lr: float = 2e-5, max_length: int = 80) -> None:
        super().__init__(backbone, lr)
        self.save_hyperparameters()
        self.hparams.pop("vocabulary", None)  # LightningCLI adds this linked argument even if it is not taken.
        self.network = CrossEncoder(backbone, max_length)


class _WordBaseline(PairModule):
    def __init__(self, lr: float, **sizes: int) -> None:
        super().__init__("", lr)
        for name, size in sizes.items():
            if size < 1:
                raise UserError(f"model.{name} is {size}. Give at least 1.")

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"vocabulary": len(self.hparams["vocabulary"])}


class BagOfWords(_WordBaseline):
    """Predicts from the cosine of the two sentences' word counts, after one shared dense layer.

    Args:
        vocabulary: The known words. The command takes them from the data.
        lr: The learning rate.
        max_length: Words kept of a sentence.
        width: The width of the dense layer.
    """

    variant = "bow"

    def __init__(self, vocabulary: list[str], lr: float = 1e-3, max_length: int = 200, width: int = 100) -> None:
        super().__init__(lr, max_length=max_length, width=width)
        self.save_hyperparameters(logger=False)  # The vocabulary is the user's text.
        self.network = CountsCosine(vocabulary, max_length, width)


class BiLSTM(_WordBaseline):
    """Predicts with a dense network on the final states of one bidirectional LSTM for the two sentences.

    Args:
        vocabulary: The known words. The command takes them from the data.
        lr: The learning rate.
        max_length: Words kept of a sentence.
        embedding_width: The width of the word vectors, which are learned from scratch.
        width: Units in each direction.
    """

    variant = "bilstm"

    def __init__(
        self,
        vocabulary: list[str],
        lr: float = 1e-3,
        max_length: int = 200,
        embedding_width: int = 300,
        width: int = 256,
    ) -> None:
        super().__init__(lr, max_length=max_length, embedding_width=embedding_width, width=width)
        self.save_hyperparameters(logger=False)  # The vocabulary is the user's text.
        self.network = Recurrent(vocabulary, max_length, embedding_width, width)
