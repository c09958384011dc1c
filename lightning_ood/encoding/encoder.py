"""A text encoder with its classification head: one pass gives logits and every pooling."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lightning_ood.encoding import layouts
from lightning_ood.encoding.attention import PACKED_ATTENTION
from lightning_ood.encoding.batches import HEADS, BlockwiseBatch, ordinary_values
from lightning_ood.encoding.devices import without_autocast
from lightning_ood.encoding.layouts import padded
from lightning_ood.encoding.passes import Tokens, Values, borrowed, run_pass, token_budget
from lightning_ood.encoding.placement import Placement
from lightning_ood.encoding.pooling import HEAD_POOLING
from lightning_ood.encoding.pretrained import Pretrained, load_config
from lightning_ood.errors import UserError

LENGTH = "log_length"  # An output beside the poolings: the log of the number of tokens that are read.

log = logging.getLogger(__name__)


def is_causal(config: Any) -> bool:
    """Whether a model reads from left to right only."""
    kind = config.model_type
    causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return causal or (kind in HEADS and getattr(config, "is_decoder", False))


class Encoder(Pretrained):
    """Any Hugging Face text encoder, under the head that `AutoModelForSequenceClassification` gives it.

    Args:
        num_classes: The size of a new head, or None to keep the head that the model has.

    Attributes:
        packs: Whether its batches can be packed, which they are on a CPU.
        linear: The head of a frozen encoder. If it is set, it gives the logits, from the pooling `HEAD_POOLING`.
    """

    linear: nn.Linear | None

    def __init__(self, backbone: str, num_classes: int | None = 2, max_length: int = 512, **options: Any) -> None:
        config = load_config(backbone)
        kind = config.model_type
        if is_causal(config):
            raise UserError(
                f"{backbone} is a language model, not a text encoder: its first token says nothing about the text. "
                "Choose an encoder such as FacebookAI/roberta-base, or train it with the overlay --config gpt2."
            )
        if num_classes is not None:
            config.num_labels = num_classes
        if kind in HEADS:
            options["attn_implementation"] = PACKED_ATTENTION
        super().__init__(
            backbone, AutoModelForSequenceClassification, config, max_length, ignore_mismatched_sizes=True, **options
        )
        self.packs = kind in HEADS
        if self.packs:
            BlockwiseBatch.prepare(self.model)
        self.linear = None

    @classmethod
    def of_classifier(cls, name: str, max_length: int) -> "Encoder":
        """A model that is fine-tuned already, with its own head."""
        encoder = cls(name, None, max_length)
        encoder.max_length = min(encoder.max_length, int(encoder.tokenizer.model_max_length))  # As its pipeline cuts.
        config = encoder.model.config
        if encoder.made_up:
            raise UserError(f"{name} has no trained classification head. Give it as the backbone, not the classifier.")
        if config.num_labels < 2 or config.problem_type in ("regression", "multi_label_classification"):
            raise UserError(f"{name} does not choose one class a text, as a guard's classifier must. Name another.")
        return encoder

    @property
    def num_classes(self) -> int:
        return int(self.model.config.num_labels) if self.linear is None else self.linear.out_features

    @property
    def own_classes(self) -> list[str]:
        config = self.model.config
        return [str(config.id2label[number]) for number in range(config.num_labels)]

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        # Without special tokens, an empty text would have no first token.
        return [row or [self.model.config.pad_token_id] for row in super().tokenize(texts)]

    def forward(self, tokens: Tokens, outputs: Collection[str]) -> Values:
        """Each of `outputs` (`logits`, `LENGTH` or a pooling) for one batch, with gradients."""
        if not self.packs:
            return self.of_padded(*padded(tokens, self.model.config.pad_token_id, self.model.device), outputs)
        batch = BlockwiseBatch(self.model, tokens, self.poolings(outputs))
        return self._chosen(batch.values, torch.tensor(list(map(len, tokens))), outputs)

    def of_padded(self, ids: Tensor, mask: Tensor, outputs: Collection[str]) -> Values:
        """As `forward`, through the model's ordinary call."""
        values = ordinary_values(self.model, ids, mask, sorted(self.poolings(outputs)))
        return self._chosen(values, mask.sum(1), outputs)

    def _chosen(self, values: Values, lengths: Tensor, outputs: Collection[str]) -> Values:
        if LENGTH in outputs:
            values[LENGTH] = lengths[:, None].float().log()
        if "logits" in outputs:
            values["logits"] = values["logits"].float() if self.linear is None else self.linear_logits(values)
        return {name: values[name] for name in outputs}

    def compile_blocks(self) -> None:
        """`torch.compile` each block for any number of tokens. They share one compilation, and no weight is renamed."""
        log.info("The encoder will be compiled, so its first steps and passes pause for a minute or so.")
        blocks = [layer for layer in self.model.modules() if isinstance(layer, GradientCheckpointingLayer)]
        for block in blocks or [self.model.base_model]:
            block.compile(dynamic=True)

    def poolings(self, outputs: Collection[str]) -> set[str]:
        """Those that `outputs` take."""
        read_by_head = {HEAD_POOLING} if "logits" in outputs and self.linear is not None else set()
        return {*outputs, *read_by_head} - {"logits", LENGTH}

    def linear_logits(self, values: Values) -> Tensor:
        """Without autocast, so that cached and fresh features give the same logits."""
        assert self.linear is not None
        features = values[HEAD_POOLING]
        with without_autocast(features.device):
            return nn.functional.linear(features, self.linear.weight.to(features), self.linear.bias.to(features))

    def head(self, last_cls: Tensor) -> Tensor:
        """Logits from `last_cls` features, for the architectures that pack."""
        return HEADS[self.model.config.model_type](self.model, last_cls[:, None])

    def values(self, texts: Sequence[str], outputs: Collection[str], placement: Placement, label: str = "") -> Values:
        tokens = self.tokenize(texts)
        with borrowed(self, placement):
            return run_pass(tokens, lambda batch: self(batch, outputs), placement, token_budget(placement), label)


class DropoutPasses:
    """Logits from passes with dropout on: output `passes5` has shape (texts, 5, classes).

    The n-th pass is seeded with n, so it is the same whatever else is asked for, given the same texts and devices.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def values(self, texts: Sequence[str], outputs: Collection[str], placement: Placement, label: str = "") -> Values:
        counts = {name: int(name.removeprefix("passes")) for name in outputs}
        tokens = self.encoder.tokenize(texts)
        passes = []
        with borrowed(self.encoder, placement, dropout=True), self._unfused_attention(placement.device):
            for number in range(max(counts.values())):
                torch.manual_seed(number * placement.world_size + placement.rank)
                title = label and f"{label}, pass {number + 1}"
                passes.append(run_pass(tokens, self._logits, placement, token_budget(placement), title)["logits"])
        return {name: torch.stack(passes[:count], dim=1) for name, count in counts.items()}

    @contextmanager
    def _unfused_attention(self, device: torch.device) -> Iterator[None]:
        """For padded batches, since the fused attention of Apple's GPUs refuses dropout when no gradient is kept."""
        if self.encoder.packs and layouts.suits_packing(device):
            yield
            return
        model = self.encoder.model
        usual = model.config._attn_implementation
        model.set_attn_implementation("eager")
        try:
            yield
        finally:
            model.set_attn_implementation(usual)

    def _logits(self, tokens: Tokens) -> Values:
        return self.encoder(tokens, ["logits"])
