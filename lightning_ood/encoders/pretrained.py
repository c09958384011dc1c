"""Loading a Hugging Face model and its tokenizer, and hashing them to tell models apart."""

import hashlib
import json
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoTokenizer

from lightning_ood.encoders.loading import loading, quietly
from lightning_ood.errors import UserError
from lightning_ood.files import digest
from lightning_ood.forking import without_forks

# Settings that say where a model came from or what its head does, and change no feature.
_INCIDENTAL = {"_name_or_path", "architectures", "dtype", "id2label", "label2id", "transformers_version"}
_TOKENIZING = threading.Lock()  # A call changes the tokenizer's settings.
_SAMPLE = "Isn't  Café 42 open?"
# Cutting a text changes only the tokens of its last word, and WordPiece makes at most 100 of one word.
_SPARE_TOKENS = 128
_CHARACTERS_A_TOKEN = 6
_MOST_CHARACTERS_A_TOKEN = 128


def load_config(backbone: str) -> Any:
    with loading(backbone) as source:
        return AutoConfig.from_pretrained(source.name, **source.options)


def location(backbone: str) -> str:
    """Return `backbone` as an absolute path if it is a folder, so that it is found from anywhere."""
    return str(Path(backbone).resolve()) if Path(backbone).is_dir() else backbone


def weights_digest(module: nn.Module, skipped: Collection[str] = ()) -> str:
    weights = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        if name not in skipped:
            weights.update(name.encode())
            weights.update((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().contiguous().numpy())
    return weights.hexdigest()


class Pretrained(nn.Module):
    """A model in training mode, by default in float32, with its tokenizer.

    Attributes:
        max_length: The length asked for, or the most that the model takes if that is less.
        content: Hashes of the weights as loaded, without any new head, and of the tokenizer's behaviour. They do not
            depend on how a version of transformers writes its settings down.
        fingerprint: A stricter hash, of those weights and of all settings of the architecture and the tokenizer.
        new_weights: The names of the weights that the model did not come with.
        prompt: Goes before every text.
    """

    prompt = ""

    def __init__(
        self, backbone: str, auto_class: Any, config: Any, max_length: int, dtype: str | None = None, **options: Any
    ) -> None:
        super().__init__()
        with loading(backbone) as source:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(source.name, **source.options)
            model, report = auto_class.from_pretrained(
                source.name,
                config=config,
                dtype=getattr(torch, dtype or "float32"),
                output_loading_info=True,
                use_kernels=False,  # On CUDA they would be fetched from the Hub at every switch of train and eval.
                **source.options,
                **options,
            )
        # Transformers makes up a tokenizer, or weights, for what a folder lacks, and raises nothing.
        if len(self.tokenizer) <= len(set(self.tokenizer.all_special_tokens)):
            raise UserError(f"{backbone} holds no tokenizer. Write one there with tokenizer.save_pretrained().")
        self.new_weights = new_weights = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
        prefix = f"{model.base_model_prefix}."
        if lacking := sorted(key for key in new_weights if key.startswith(prefix) and "pooler" not in key):
            raise UserError(
                f"{backbone} has no matching weights for {len(lacking)} tensors of its architecture, such as "
                f"{lacking[0]}. Save the model again with save_pretrained()."
            )
        if max_length <= self.tokenizer.num_special_tokens_to_add():
            raise UserError(f"max_length is {max_length}, which leaves no room for text. Raise it.")
        self.model: Any = model.train()  # It is loaded with dropout off, and Lightning would leave it so.
        self.max_length = min(max_length, self._longest_input())
        self.identify()

    def identify(self) -> None:
        """Set `content` and `fingerprint` for the weights and the tokenizer as they are now."""
        skipped = {key.removeprefix(f"{self.model.base_model_prefix}.") for key in self.new_weights}
        self.content = {"weights": weights_digest(self.model.base_model, skipped), "tokenizer": self.tokenizer_digest()}
        self.fingerprint = self._fingerprint()

    def save_pretrained(self, folder: Path) -> None:
        with quietly():
            self.model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    def check_as_saved(self, folder: Path, tokenizer: str, unused: str | None = None) -> None:
        """Check that loading gave back the saved model.

        `tokenizer` is the saved tokenizer's hash. Weights whose name contains `unused` may be missing.
        """
        if any(not unused or unused not in key for key in self.new_weights) or self.content["tokenizer"] != tokenizer:
            raise UserError(
                f"This version of transformers does not read {folder} as it was saved. Install the version that its "
                "config.json names, or fit it again."
            )

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return self._ids([self.prompt + self._kept_part(text) for text in texts], self.max_length)

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """Count each text's tokens, special ones included, up to `max_length` + 1."""
        parts = [self.prompt + self._kept_part(text) for text in texts]
        return [len(row) for row in self._ids(parts, self.max_length + 1)]

    def _ids(self, texts: Sequence[str], length: int) -> list[list[int]]:
        options = {"truncation": True, "max_length": length, "return_attention_mask": False}
        tokens: list[list[int]] = []
        for start in range(0, len(texts), 2048):  # The tokenizer holds far more than the ids for each text.
            with without_forks(), _TOKENIZING:
                tokens += self.tokenizer(list(texts[start : start + 2048]), **options)["input_ids"]
        return tokens

    def _kept_part(self, text: str) -> str:
        """Return enough of `text` to give the same tokens. A tokenizer would split all of it before it truncates."""
        enough = self.max_length + _SPARE_TOKENS
        size = enough * _CHARACTERS_A_TOKEN

        def part(size: int) -> str:
            return text[:size] if self.tokenizer.truncation_side == "right" else text[-size:]

        while 2 * size < min(len(text), self.max_characters):
            if len(self._ids([part(size)], enough)[0]) == enough:
                return part(size)
            size *= 4
        return part(self.max_characters)

    @property
    def max_characters(self) -> int:
        """The most characters that are read. This cuts a long text that has few tokens, such as one endless word."""
        return _MOST_CHARACTERS_A_TOKEN * max(self.max_length, 512)

    def _longest_input(self) -> int:
        positions = getattr(self.model.config, "max_position_embeddings", None) or self.tokenizer.model_max_length
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        pad_id = getattr(table, "padding_idx", None)
        return int(positions - (0 if pad_id is None else pad_id + 1))

    def tokenizer_digest(self) -> str:
        return digest([self.tokenizer.get_vocab(), self.tokenizer(_SAMPLE)["input_ids"]])

    def tokenizer_rules(self) -> dict[str, Any]:
        if self.tokenizer.is_fast:
            return {**json.loads(self.tokenizer.backend_tokenizer.to_str()), "truncation": None, "padding": None}
        return {"vocab": self.tokenizer.get_vocab(), "lower": getattr(self.tokenizer, "do_lower_case", None)}

    def _fingerprint(self) -> str:
        architecture = json.loads(self.model.config.to_json_string(use_diff=True))
        settings = {key: value for key, value in architecture.items() if key not in _INCIDENTAL}
        return digest([self.content["weights"], settings, self.tokenizer_rules(), self.tokenizer.truncation_side])
