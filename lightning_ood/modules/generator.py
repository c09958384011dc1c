"""GAPX's three generators."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor

from lightning_ood.data.base import BaseData, Batch
from lightning_ood.encoding.devices import on_device
from lightning_ood.encoding.pair_models import unpacked
from lightning_ood.encoding.seq2seq import Conditional, Joint, Seq2Seq
from lightning_ood.errors import unknown
from lightning_ood.modules.pairs import PAPER, PairModule
from lightning_ood.paraphrase.evaluation import pair_metrics
from lightning_ood.texts import Pair

_LABELS = {"positive": 1, "negative": 0, "distribution": None}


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
        if role not in _LABELS:
            raise unknown("role", role, _LABELS)
        self.save_hyperparameters()
        self.hparams.pop("vocabulary", None)  # LightningCLI adds what it links, taken or not.
        self.variant, self.label = role, _LABELS[role]
        self.network = Joint(backbone, 2 * max_length) if self.label is None else Conditional(backbone, max_length)
        self.both_orders = both_orders and self.label is not None

    def training_inputs(self, data: BaseData) -> Sequence[Pair]:
        return self._in_its_orders(super().training_inputs(data))

    def _in_its_orders(self, pairs: Sequence[Pair]) -> list[Pair]:
        return [*pairs, *((b, a) for a, b in pairs if self.both_orders)]

    def batch_loss(self, batch: Batch) -> Tensor:
        pairs = batch["pairs"]
        rows = self.training_tokens(self._in_its_orders(pairs))
        counts = on_device(torch.tensor(list(map(len, unpacked(rows)[1]))), self.device)
        by_pair = (values.view(-1, len(pairs)).sum(0) for values in (self.network(rows) * counts, counts))
        totals, counts = self.global_batch(batch, *by_pair)
        return totals.sum() / counts.sum()

    def summarise(self, values: Tensor, labels: Tensor) -> dict[str, float]:
        """The mean of L or D over the pairs. The positive model's AUROC is that of OODP."""
        ranking = {} if self.label is None else pair_metrics(values.numpy() * (-1) ** self.label, labels.tolist())
        return {"loss": float(values.mean())} | {key: ranking[key] for key in ranking.keys() & {"auroc"}}
