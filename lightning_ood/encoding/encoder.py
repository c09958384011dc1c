"""A text encoder with its classification head: one pass gives logits and every pooling."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lightning_ood.encoding.batches import HEADS, PACKED_ATTENTION, PackedBatch, PaddedBatch
from lightning_ood.encoding.passes import Tokens, Values, borrowed, run_pass, token_budget
from lightning_ood.encoding.placement import Placement
from lightning_ood.encoding.pooling import POOLINGS
from lightning_ood.encoding.pretrained import Pretrained, load_config
from lightning_ood.errors import UserError


class Encoder(Pretrained):
    """Any Hugging Face text encoder, under the head that `AutoModelForSequenceClassification` gives it."""

    def __init__(self, backbone: str, num_classes: int = 2, max_length: int = 512) -> None:
        config = load_config(backbone)
        kind = config.model_type
        causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        if causal or (kind in HEADS and getattr(config, "is_decoder", False)):
            raise UserError(
                f"{backbone} is a language model, not a text encoder: its first token says nothing about the text. "
                "Choose an encoder such as FacebookAI/roberta-base, or train it with the overlay --config gpt2."
            )
        config.num_labels = num_classes
        attention = {"attn_implementation": PACKED_ATTENTION} if kind in HEADS else {}
        super().__init__(
            backbone, AutoModelForSequenceClassification, config, max_length, ignore_mismatched_sizes=True, **attention
        )
        self.packs = kind in HEADS

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        # Without special tokens, an empty text would have no first token.
        return [row or [self.model.config.pad_token_id] for row in super().tokenize(texts)]

    def forward(self, tokens: Tokens, outputs: Collection[str]) -> Values:
        """Each of `outputs` (`logits` or a pooling) for one batch, with gradients."""
        poolings = {name: POOLINGS[name] for name in outputs if name != "logits"}
        every_layer = any(pooling.every_layer for pooling in poolings.values())
        batch = PackedBatch(self.model, tokens, every_layer) if self.packs else PaddedBatch(self.model, tokens)
        return {name: poolings[name](batch) if name in poolings else batch.logits.float() for name in outputs}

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
        with borrowed(self.encoder, placement, dropout=True):
            for number in range(max(counts.values())):
                torch.manual_seed(number * placement.world_size + placement.rank)
                title = label and f"{label}, pass {number + 1}"
                passes.append(run_pass(tokens, self._logits, placement, token_budget(placement), title)["logits"])
        return {name: torch.stack(passes[:count], dim=1) for name, count in counts.items()}

    def _logits(self, tokens: Tokens) -> Values:
        return self.encoder(tokens, ["logits"])
