"""A Hugging Face encoder as its publisher meant it, following the files of a sentence-transformers model."""

import json
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from tokenizers import normalizers
from torch import Tensor, nn
from transformers.utils import cached_file

from lightning_ood.encoders.devices import without_autocast
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.passes import Values
from lightning_ood.encoders.pooling import LAST_MAX, MIDDLE
from lightning_ood.encoders.pretrained import load_config, name_and_revision
from lightning_ood.files import digest

SENTENCE = "sentence"
# Our name for each pooling that sentence-transformers' files can name, in the order in which it joins them.
_POOLINGS = {"cls": "last_cls", "cls_token": "last_cls", "max": LAST_MAX, "max_tokens": LAST_MAX}
_POOLINGS |= {"mean": "last_avg", "mean_tokens": "last_avg"}
_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU, "Sigmoid": nn.Sigmoid}
_LAYERS = "layers.safetensors"

log = logging.getLogger(__name__)


class SentenceEncoder(HuggingFaceEncoder):
    """Its view `sentence` is the publisher's embedding, with their pooling, further layers, prompt and length.

    For a model that is not a sentence-transformers model, that view is the mean of the last layer.

    Args:
        recipe: The `poolings`, `layers`, `prompt` and `lower_case` of a saved encoder. By default its files give them.
    """

    views = (SENTENCE, MIDDLE)

    def __init__(
        self, backbone: str, max_length: int = 512, recipe: dict[str, Any] | None = None, **options: Any
    ) -> None:
        if recipe is None:
            load_config(backbone)  # A model that cannot be found is refused before anything else is asked for.
            recipe, weights = _published_recipe(backbone)
            stated = _json(backbone, "sentence_bert_config.json") or {}
            recipe["lower_case"] = bool(stated.get("do_lower_case"))
            max_length = min(max_length, stated.get("max_seq_length") or max_length)
        else:
            weights = load_file(Path(backbone) / _LAYERS)
        super().__init__(backbone, 2, max_length, **options)
        self.backbone, self.recipe, self.prompt = backbone, recipe, recipe["prompt"]
        if recipe["lower_case"]:
            self._read_in_lower_case()
        self.layers = nn.Sequential(*map(_layer, recipe["layers"]))
        self.layers.load_state_dict(weights)
        self.fingerprint = digest([self.fingerprint, recipe, [float(each.sum()) for each in weights.values()]])

    def _read_in_lower_case(self) -> None:
        """As a rule of the tokenizer, so that an export has it too."""
        backend = self.tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        self.content["tokenizer"] = self.tokenizer_digest()

    def with_weights_of(self, tuned: HuggingFaceEncoder) -> "SentenceEncoder":
        """Return a new encoder like this one, with the weights of a fine-tuned copy of its model."""
        encoder = SentenceEncoder(self.backbone, self.max_length)
        encoder.model.base_model.load_state_dict(tuned.unadapted(merged=True).model.base_model.state_dict())
        return encoder

    def save(self, folder: Path) -> dict[str, Any]:
        save_file({key: value.cpu() for key, value in self.layers.state_dict().items()}, folder / _LAYERS)
        return super().save(folder) | {"recipe": self.recipe}

    @classmethod
    def load(cls, folder: Path, **settings: Any) -> Self:
        folder = folder.resolve(strict=True)
        encoder = cls(str(folder), settings["max_length"], settings["recipe"], use_safetensors=True)
        encoder.check_as_saved(folder, settings["tokenizer"])
        return encoder

    def poolings(self, outputs: Collection[str]) -> set[str]:
        return super().poolings(outputs) - {SENTENCE} | set(self.recipe["poolings"] if SENTENCE in outputs else ())

    def _chosen(self, values: Values, lengths: Tensor, outputs: Collection[str]) -> Values:
        if SENTENCE in outputs:
            pooled = torch.cat([values[name] for name in self.recipe["poolings"]], dim=1)
            with without_autocast(pooled.device):
                values[SENTENCE] = self.layers(pooled)
        return super()._chosen(values, lengths, outputs)


class _Normalize(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.normalize(rows)


def _layer(settings: dict[str, Any]) -> nn.Module:
    if settings["kind"] == "Normalize":
        return _Normalize()
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    return nn.Sequential(linear, _ACTIVATIONS[settings["activation"]]())


def _published_recipe(backbone: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return what the model's own files say to do after the transformer, and the weights of its further layers."""
    poolings, layers, weights = ["last_avg"], list[dict[str, Any]](), dict[str, Tensor]()
    pools_prompt = True
    for module in _json(backbone, "modules.json") or []:
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        config = (_json(backbone, f"{folder}/config.json") if kind in ("Pooling", "Dense") else None) or {}
        activation = config.get("activation_function", "").rpartition(".")[2]
        if kind == "Pooling" and (modes := _pooling_modes(config)) and set(modes) <= set(_POOLINGS):
            poolings, pools_prompt = [_POOLINGS[mode] for mode in modes], config.get("include_prompt", True)
        elif kind == "Dense" and activation in _ACTIVATIONS:
            own = _weights(backbone, folder)
            weights |= {f"{len(layers)}.0.{key.removeprefix('linear.')}": value.float() for key, value in own.items()}
            sizes = {key: config[key] for key in ("in_features", "out_features", "bias")}
            layers.append({"kind": kind, "activation": activation, **sizes})
        elif kind == "Normalize":
            layers.append({"kind": kind})
        elif kind not in ("Transformer", "Dropout"):
            log.warning(
                "%s has a %s module that is not supported, or lacks its files. Using mean pooling.", backbone, kind
            )
            poolings, layers, weights = ["last_avg"], [], {}
            break
    general = _json(backbone, "config_sentence_transformers.json") or {}
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
    if prompt and not pools_prompt:
        log.warning("%s leaves its prompt out of the pooling, which is not supported. It is pooled too.", backbone)
    return {"poolings": poolings, "layers": layers, "prompt": prompt}, weights


def _pooling_modes(config: dict[str, Any]) -> Sequence[str]:
    """Newer files name the modes, and older ones have a flag for each."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    flagged = [
        key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on
    ]
    return sorted(flagged)


def _file(backbone: str, name: str) -> str | None:
    model, revision = name_and_revision(backbone)
    try:
        return cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    except OSError:
        if name == "modules.json":
            log.warning("Cannot reach the Hub to ask how %s pools its tokens. Using mean pooling.", backbone)
        return None


def _json(backbone: str, name: str) -> Any:
    return json.loads(Path(path).read_bytes()) if (path := _file(backbone, name)) else None


def _weights(backbone: str, folder: str) -> dict[str, Tensor]:
    if path := _file(backbone, f"{folder}/model.safetensors"):
        return load_file(path)
    return dict(torch.load(str(_file(backbone, f"{folder}/pytorch_model.bin")), "cpu", weights_only=True))
