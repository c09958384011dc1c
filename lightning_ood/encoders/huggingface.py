"""A text encoder with its classification head: one pass gives logits and every pooling."""

import json
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lightning_ood.encoders import layouts
from lightning_ood.encoders.adapters import LoRA, adapter_weights, add_adapters, without_adapters
from lightning_ood.encoders.attention import PACKED_ATTENTION
from lightning_ood.encoders.base import EMPTY, TRUNCATED, ExportableEncoder
from lightning_ood.encoders.batches import (
    HEADS,
    BlockwiseBatch,
    causal_values,
    into_last_layer,
    last_layer,
    ordinary_values,
)
from lightning_ood.encoders.devices import without_autocast
from lightning_ood.encoders.layouts import padded
from lightning_ood.encoders.passes import Tokens, Values, evaluating, run_pass, token_budget
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.plain import PlainBert
from lightning_ood.encoders.pooling import HEAD_POOLING, POOLINGS
from lightning_ood.encoders.pretrained import Pretrained, load_config
from lightning_ood.errors import UserError
from lightning_ood.heads import CosineHead, LinearHead

LENGTH = "log_length"  # An output beside the poolings: the log of the number of tokens that are read.
PENULTIMATE = "penultimate"  # Another: what the layer that gives the logits reads.
_FURTHER = "further.safetensors"  # Adapters and heads that transformers does not save.

log = logging.getLogger(__name__)


def is_causal(config: Any) -> bool:
    """Whether a model reads from left to right only."""
    kind = config.model_type
    causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return causal or (kind in HEADS and getattr(config, "is_decoder", False))


def _to_own_precision(layer: Any, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(layer.weight.dtype)


class HuggingFaceEncoder(Pretrained, ExportableEncoder):
    """Any Hugging Face text encoder or decoder, under the head that `AutoModelForSequenceClassification` gives it.

    Args:
        num_classes: The size of a new head, or None to keep the head that the model has.
        dtype: `bfloat16` or `float16` for the weights below the head, or None for float32.

    Attributes:
        packs: Whether its batches can be packed, which they are on a CPU.
        linear: The head of a frozen `Classifier`. If it is set, it gives the logits, from the main view.
        plain: A quicker way to run the model, once it serves on a CPU.
        lora: The settings of its adapters, if it has any.
    """

    views = tuple(dict.fromkeys([HEAD_POOLING, *POOLINGS, LENGTH]))
    linear: LinearHead | None
    plain: PlainBert | None
    lora: LoRA | None = None

    def __init__(
        self,
        backbone: str,
        num_classes: int | None = 2,
        max_length: int = 512,
        dtype: str | None = None,
        **options: Any,
    ) -> None:
        config = load_config(backbone)
        kind = config.model_type
        if is_causal(config) and kind in (*HEADS, "xlnet"):
            raise UserError(f"{backbone} is neither a plain text encoder nor a plain decoder. Choose another model.")
        if num_classes is not None:
            config.num_labels = num_classes
        if kind in HEADS:
            options["attn_implementation"] = PACKED_ATTENTION
        super().__init__(
            backbone,
            AutoModelForSequenceClassification,
            config,
            max_length,
            dtype,
            ignore_mismatched_sizes=True,
            **options,
        )
        self.architecture = kind
        self.packs = kind in HEADS
        if self.packs:
            BlockwiseBatch.prepare(self.model)
        self.linear = self.plain = None
        self.causal, self.dtype_name = is_causal(config) and not config.is_encoder_decoder, dtype
        if self.causal and [name for name, _ in self.model.named_children()][1:] not in (["score"], ["classifier"]):
            raise UserError(f"{backbone} is a decoder whose head is more than one linear layer. Choose another model.")
        if self.model.config.pad_token_id is None:  # Padding is masked, so any token will do.
            self.model.config.pad_token_id = self.tokenizer.pad_token_id or self.tokenizer.eos_token_id or 0
        below = set(self.model.base_model.modules())
        for layer in self.model.modules() if dtype else ():
            if layer not in below and hasattr(layer, "weight"):  # In 16 bits, small steps would leave it unchanged.
                layer.float().register_forward_pre_hook(_to_own_precision)

    def adapt(self, settings: LoRA) -> None:
        """Freeze the weights below the head, and give them adapters."""
        add_adapters(self.model.base_model, settings)
        self.lora = settings

    def unadapted(self, merged: bool = False) -> Self:
        """Return the encoder on the same weights without its adapters, or with them `merged` into new weights."""
        encoder: Self = without_adapters(self, merged)
        encoder.lora = None
        return encoder

    def is_base_of(self, other: object) -> bool:
        """Return whether `other` is this encoder with adapters."""
        is_adapted = isinstance(other, HuggingFaceEncoder) and other.lora and not self.lora
        return bool(is_adapted) and next(self.parameters()) is next(cast(nn.Module, other).parameters())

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
        self.unadapted().save_pretrained(folder)
        is_cosine = isinstance(self.linear, CosineHead)  # A guard keeps a frozen model's head itself.
        further = adapter_weights(self) | (
            self.linear.state_dict(prefix="linear.") if self.linear and is_cosine else {}
        )
        if self.dtype_name:  # Loading rounds all weights of the model's own file, and so would round the head.
            below = f"model.{self.model.base_model_prefix}."
            further |= {
                key: weights
                for key, weights in self.model.state_dict(prefix="model.").items()
                if not key.startswith(below)
            }
        if further:
            save_file({key: weights.cpu().contiguous() for key, weights in further.items()}, folder / _FURTHER)
        settings = {"dtype": self.dtype_name, "lora": self.lora and asdict(self.lora), "cosine": is_cosine}
        used = {key: value for key, value in settings.items() if value}
        return {"max_length": self.max_length, "tokenizer": self.content["tokenizer"], **used}

    @classmethod
    def load(cls, folder: Path, **settings: Any) -> Self:
        folder = folder.resolve(strict=True)  # Anything but a folder would be looked for on the Hub.
        # Transformers does not save the labels if there are two, its default. BART would then assume three.
        labels = None if "id2label" in json.loads((folder / "config.json").read_bytes()) else 2
        encoder = cls(str(folder), labels, settings["max_length"], settings.get("dtype"), use_safetensors=True)
        encoder.check_as_saved(folder, settings["tokenizer"])
        if (folder / _FURTHER).is_file():
            further = load_file(folder / _FURTHER)
            if lora := settings.get("lora"):
                with torch.random.fork_rng(devices=[]):
                    encoder.adapt(LoRA(**lora))
            if settings.get("cosine"):
                encoder.linear = CosineHead.empty(*reversed(further["linear.weight"].shape))
            if encoder.load_state_dict(further, strict=False).unexpected_keys:
                raise UserError(f"This version of peft does not read the adapters in {folder}. Fit the guard again.")
        return encoder

    def serve_on(self, device: torch.device) -> None:
        self.plain = None
        self.to(device).eval()
        if device.type == "cpu" and not self.lora and PlainBert.suits(self.model):
            self.plain = PlainBert(self.model)

    def runs_concurrently(self, placement: Placement) -> bool:
        return self.plain is not None and placement.device.type == "cpu" and placement.precision == "float32"

    @property
    def num_classes(self) -> int:
        return self.linear.num_classes if self.linear else int(self.model.config.num_labels)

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

    def unreadable_rows(self, texts: Sequence[str]) -> set[int]:
        unknown = self.tokenizer.unk_token_id
        nothing = {unknown, *self._tokens_of_no_text}
        return {number for number, row in enumerate(self.tokenize(texts)) if unknown in row and set(row) <= nothing}

    def forward(self, tokens: Tokens, outputs: Collection[str]) -> Values:
        """Return each of `outputs` (`logits`, `PENULTIMATE`, `LENGTH` or a pooling) for one batch, with gradients."""
        if not self.packs:
            return self.of_padded(*padded(tokens, self.model.config.pad_token_id, self.model.device), outputs)
        batch = BlockwiseBatch(self.model, tokens, self.poolings(outputs))
        return self._chosen(batch.values, torch.tensor(list(map(len, tokens))), outputs)

    def of_padded(self, ids: Tensor, mask: Tensor, outputs: Collection[str]) -> Values:
        """Do what `forward` does for a padded batch, with operations that can be traced."""
        poolings = sorted(self.poolings(outputs))
        if self.plain:
            values = self.plain(self.model, ids, mask, poolings, with_logits="logits" in outputs)
        elif self.causal:
            values = causal_values(self.model, ids, mask, poolings)
        else:
            with self._noting_penultimate(PENULTIMATE in outputs and not self.packs) as noted:
                values = ordinary_values(self.model, ids, mask, poolings) | noted
        return self._chosen(values, mask.sum(1), outputs)

    @contextmanager
    def _noting_penultimate(self, wanted: bool) -> Iterator[Values]:
        """Yield a dict that gets the last layer's input. Such models run in one thread at a time."""
        noted: Values = {}
        with ExitStack() as stack:
            if wanted:
                hook = last_layer(self.model).register_forward_pre_hook(
                    lambda _, args: noted.update({PENULTIMATE: args[0]})
                )
                stack.callback(hook.remove)
            yield noted

    def last_layer(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias that turn `PENULTIMATE` into logits."""
        layer = self.linear or last_layer(self.model)
        weight = (self.linear.rows() if self.linear else layer.weight).detach().float().cpu()
        return weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().float().cpu()

    def _chosen(self, values: Values, lengths: Tensor, outputs: Collection[str]) -> Values:
        if PENULTIMATE in outputs and self.linear is not None:
            values[PENULTIMATE] = self.linear.inputs(values[HEAD_POOLING])
        elif PENULTIMATE in outputs and (self.packs or self.causal):
            values[PENULTIMATE] = into_last_layer(self.model, values["last_cls"]) if self.packs else values["last_cls"]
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
        of_head = {"logits", PENULTIMATE}.intersection(outputs)
        read_by_head = {HEAD_POOLING} if of_head and self.linear is not None else set()
        read_by_head |= {"last_cls"} if PENULTIMATE in outputs else set()
        return {*outputs, *read_by_head} - of_head - {LENGTH}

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
            values[EMPTY] = torch.tensor([[row == self._tokens_of_no_text] for row in tokens]).float()
        if TRUNCATED in outputs:
            cut = [[self._is_truncated(text, row)] for text, row in zip(texts, tokens, strict=True)]
            values[TRUNCATED] = torch.tensor(cut).float()
        return values

    @cached_property
    def _tokens_of_no_text(self) -> list[int]:
        """Their number would not tell: a short text can join the prompt's last token, which is often a space."""
        return super().tokenize([""])[0]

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
