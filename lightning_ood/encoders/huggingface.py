"""A text encoder with its classification head: one pass gives logits and every pooling."""

import json
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModelForSequenceClassification
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lightning_ood.encoders import layouts
from lightning_ood.encoders.attention import PACKED_ATTENTION
from lightning_ood.encoders.base import EMPTY, TRUNCATED, ExportableEncoder
from lightning_ood.encoders.batches import HEADS, BlockwiseBatch, ordinary_values
from lightning_ood.encoders.devices import without_autocast
from lightning_ood.encoders.layouts import padded
from lightning_ood.encoders.passes import Tokens, Values, evaluating, run_pass, token_budget
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.plain import PlainBert
from lightning_ood.encoders.pooling import HEAD_POOLING, POOLINGS
from lightning_ood.encoders.pretrained import Pretrained, load_config
from lightning_ood.errors import UserError
from lightning_ood.heads import LinearHead
from lightning_ood.texts import rows_not_seen

LENGTH = "log_length"  # An output beside the poolings: the log of the number of tokens that are read.

log = logging.getLogger(__name__)


def is_causal(config: Any) -> bool:
    """Whether a model reads from left to right only."""
    kind = config.model_type
    causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return causal or (kind in HEADS and getattr(config, "is_decoder", False))


class HuggingFaceEncoder(Pretrained, ExportableEncoder):
    """Any Hugging Face text encoder, under the head that `AutoModelForSequenceClassification` gives it.

    Args:
        num_classes: The size of a new head, or None to keep the head that the model has.

    Attributes:
        packs: Whether its batches can be packed, which they are on a CPU.
        linear: The head of a frozen `Classifier`. If it is set, it gives the logits, from the main view.
        plain: A quicker way to run the model, once it serves on a CPU.
    """

    views = tuple(dict.fromkeys([HEAD_POOLING, *POOLINGS, LENGTH]))
    linear: LinearHead | None
    plain: PlainBert | None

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
        self.architecture = kind
        self.packs = kind in HEADS
        if self.packs:
            BlockwiseBatch.prepare(self.model)
        self.linear = self.plain = None

    @classmethod
    def of_classifier(cls, name: str, max_length: int) -> Self:
        """Load a model that is fine-tuned already, with its own head."""
        encoder = cls(name, None, max_length)
        encoder.max_length = min(encoder.max_length, int(encoder.tokenizer.model_max_length))  # As a pipeline would.
        config = encoder.model.config
        if encoder.new_weights:
            raise UserError(f"{name} has no trained classification head. Give it as the backbone, not the classifier.")
        if config.num_labels < 2 or config.problem_type in ("regression", "multi_label_classification"):
            raise UserError(f"{name} does not choose one class for each text, as a guard needs. Name another.")
        return encoder

    def save(self, folder: Path) -> dict[str, Any]:
        self.save_pretrained(folder)
        return {"max_length": self.max_length, "tokenizer": self.content["tokenizer"]}

    @classmethod
    def load(cls, folder: Path, **settings: Any) -> Self:
        folder = folder.resolve(strict=True)  # Anything but a folder would be looked for on the Hub.
        # Transformers does not save the labels if there are two, its default. BART would then assume three.
        labels = None if "id2label" in json.loads((folder / "config.json").read_bytes()) else 2
        encoder = cls(str(folder), labels, settings["max_length"], use_safetensors=True)
        encoder.check_as_saved(folder, settings["tokenizer"])
        return encoder

    def serve_on(self, device: torch.device) -> None:
        self.plain = None
        self.to(device).eval()
        if device.type == "cpu" and PlainBert.suits(self.model):
            self.plain = PlainBert(self.model)

    def runs_concurrently(self, placement: Placement) -> bool:
        return self.plain is not None and placement.device.type == "cpu" and placement.precision == "float32"

    @property
    def num_classes(self) -> int:
        return int(self.model.config.num_labels)

    @property
    def own_classes(self) -> list[str]:
        config = self.model.config
        return [str(config.id2label[number]) for number in range(config.num_labels)]

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return self._never_empty(super().tokenize(texts))

    def _never_empty(self, tokens: list[list[int]]) -> list[list[int]]:
        """Give an empty text a padding token. If the tokenizer adds no special tokens, it would have none."""
        return [row or [self.model.config.pad_token_id] for row in tokens]

    def standalone_tokenizer(self) -> Tokenizer:
        if not self.tokenizer.is_fast:
            raise UserError(
                f"The guard's tokenizer ({type(self.tokenizer).__name__}) cannot be exported: it is written in Python. "
                "Fit one on a backbone that has a tokenizer.json, or serve it with Guard.load."
            )
        tokenizer, pad_id = (
            Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str()),
            self.model.config.pad_token_id,
        )
        tokenizer.enable_truncation(self.max_length, direction=self.tokenizer.truncation_side)
        tokenizer.enable_padding(pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id))
        return tokenizer

    def unknown_share(self, texts: Sequence[str]) -> float:
        """Return the share of the texts' characters that lie in words which the tokenizer does not know."""
        unknown, sample = self.tokenizer.unk_token_id, [text[:1000] for text in texts[:: len(texts) // 1000 + 1]]
        if unknown is None or not self.tokenizer.is_fast:
            return 0
        found = self.tokenizer(sample, return_offsets_mapping=True, truncation=True, max_length=self.max_length)
        sizes = [
            (token == unknown, end - start)
            for row, spans in zip(found["input_ids"], found["offset_mapping"], strict=True)
            for token, (start, end) in zip(row, spans, strict=True)
        ]
        return sum(size for is_unknown, size in sizes if is_unknown) / max(sum(size for _, size in sizes), 1)

    def warn_of_unknown_words(self, training_texts: Sequence[str]) -> None:
        """Texts of unknown words all look alike, so a few of them in training make all the others look familiar."""
        special = set(self.tokenizer.all_special_ids)
        distinct = [training_texts[row] for row in rows_not_seen(training_texts, set())]
        if (count := sum(set(row) <= special for row in self.tokenize(distinct))) > 1:
            log.warning(
                "The tokenizer knows no part of %d training texts, such as lone emoji. The guard may therefore accept "
                "any text in a script that it does not know. Remove those rows, or choose a multilingual backbone.",
                count,
            )

    def forward(self, tokens: Tokens, outputs: Collection[str]) -> Values:
        """Return each of `outputs` (`logits`, `LENGTH` or a pooling) for one batch, with gradients."""
        if not self.packs:
            return self.of_padded(*padded(tokens, self.model.config.pad_token_id, self.model.device), outputs)
        batch = BlockwiseBatch(self.model, tokens, self.poolings(outputs))
        return self._chosen(batch.values, torch.tensor(list(map(len, tokens))), outputs)

    def of_padded(self, ids: Tensor, mask: Tensor, outputs: Collection[str]) -> Values:
        """Do what `forward` does for a padded batch, with operations that can be traced."""
        poolings = sorted(self.poolings(outputs))
        if self.plain:
            values = self.plain(self.model, ids, mask, poolings, with_logits="logits" in outputs)
        else:
            values = ordinary_values(self.model, ids, mask, poolings)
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
        """Return the poolings that must be computed to give `outputs`."""
        read_by_head = {HEAD_POOLING} if "logits" in outputs and self.linear is not None else set()
        return {*outputs, *read_by_head} - {"logits", LENGTH}

    def linear_logits(self, values: Values) -> Tensor:
        """Apply the linear head without autocast, so that cached and fresh features give the same logits."""
        assert self.linear is not None
        with without_autocast(values[HEAD_POOLING].device):
            return self.linear(values[HEAD_POOLING])

    def head(self, last_cls: Tensor) -> Tensor:
        """Turn `last_cls` features into logits. Only the architectures in `HEADS` can do this."""
        return HEADS[self.model.config.model_type](self.model, last_cls[:, None])

    def values(self, texts: Sequence[str], outputs: Collection[str], placement: Placement, label: str = "") -> Values:
        tokens, computed = super().tokenize(texts), [name for name in outputs if name not in (EMPTY, TRUNCATED)]
        is_plain, pad_id = self.runs_concurrently(placement), self.model.config.pad_token_id

        def compute(batch: Tokens) -> Values:
            return (
                self.of_padded(*padded(batch, pad_id, placement.device), computed)
                if is_plain
                else self(batch, computed)
            )

        with torch.no_grad(), placement.autocast() if is_plain else evaluating(self, placement):
            values = run_pass(self._never_empty(tokens), compute, placement, token_budget(placement), label)
        if EMPTY in outputs:  # Invisible characters, which a tokenizer drops, are as empty as spaces.
            special = self.lengths([""])[0] if self.prompt else self.tokenizer.num_special_tokens_to_add()
            values[EMPTY] = torch.tensor([[len(row) <= special] for row in tokens]).float()
        if TRUNCATED in outputs:
            cut = [[self._is_truncated(text, row)] for text, row in zip(texts, tokens, strict=True)]
            values[TRUNCATED] = torch.tensor(cut).float()
        return values

    def encode(self, texts: Sequence[str]) -> Values:
        return self.values(texts, self.views, Placement(self.model.device))

    def _is_truncated(self, text: str, tokens: list[int]) -> bool:
        """Whether `text` was cut. It is tokenised again only if it has exactly `max_length` tokens."""
        is_full = len(tokens) == self.max_length
        return len(text) > self.max_characters or (is_full and self.lengths([text])[0] > self.max_length)


class DropoutPasses:
    """Logits from passes with dropout on: output `passes5` has shape (texts, 5, classes).

    The n-th pass is seeded with n, so it is the same whatever else is asked for, given the same texts and devices.
    """

    def __init__(self, encoder: HuggingFaceEncoder) -> None:
        self.encoder = encoder

    def values(self, texts: Sequence[str], outputs: Collection[str], placement: Placement, label: str = "") -> Values:
        counts = {name: int(name.removeprefix("passes")) for name in outputs}
        tokens = self.encoder.tokenize(texts)
        passes = []
        with evaluating(self.encoder, placement, dropout=True), self._unfused_attention(placement.device):
            for number in range(max(counts.values())):
                torch.manual_seed(number * placement.world_size + placement.rank)
                title = label and f"{label}, pass {number + 1}"
                passes.append(run_pass(tokens, self._logits, placement, token_budget(placement), title)["logits"])
        return {name: torch.stack(passes[:count], dim=1) for name, count in counts.items()}

    @contextmanager
    def _unfused_attention(self, device: torch.device) -> Iterator[None]:
        """Use plain attention for padded batches. On Apple's GPUs the fused one refuses dropout without gradients."""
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
