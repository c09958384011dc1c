"""A model as sentence-transformers loads it. The library reads the files, and has the last word on the embedding."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from huggingface_hub import constants
from torch import Tensor, nn

from lightning_ood.encoders.devices import without_autocast
from lightning_ood.encoders.loading import loading
from lightning_ood.encoders.recipe import ACTIVATIONS, LAYERS, POOLINGS, Recipe
from lightning_ood.encoders.source import Source
from lightning_ood.errors import UserError
from lightning_ood.tensors import product_precision

_MODULES = "modules.json"
_SETTINGS = ("config_sentence_transformers.json", "sentence_bert_config.json")
_TRIAL_TEXTS = ("Where is my order?", " Isn't  CAFÉ 42 open?\n", "I want to change my card, 谢谢 🙂")
_CPU = torch.device("cpu")


class PublishedModel:
    """A sentence-transformers model that consists of a transformer, a pooling and further layers."""

    def __init__(self, backbone: str, source: Source) -> None:
        from sentence_transformers import SentenceTransformer  # It takes seconds, and a saved guard needs none of it.

        self.backbone = backbone
        with torch.random.fork_rng(devices=[]):
            self.model: Any = SentenceTransformer(
                source.name,
                device="cpu",
                cache_folder=constants.HF_HUB_CACHE,
                model_kwargs={"dtype": torch.float32, "use_kernels": False},
                **source.options,
            )
        self.transformer, self.pooling, *further = self.model
        self.layers = nn.Sequential(*(module for module in further if type(module).__name__ != "Dropout"))

    @property
    def max_length(self) -> int:
        return int(self.model.max_seq_length)

    def recipe(self) -> Recipe:
        modes: Any = self.pooling.pooling_mode
        modes = [modes] if isinstance(modes, str) else list(modes)
        if unknown := set(modes) - set(POOLINGS):
            raise _unsupported(self.backbone, f"has the pooling {min(unknown)}")
        prompt = self.model.prompts.get(self.model.default_prompt_name) or ""
        prompt_tokens = self.model.preprocess([_TRIAL_TEXTS[0]], prompt=prompt).get("prompt_length", 0)
        return {
            "poolings": modes,
            "unpooled_tokens": 0 if self.pooling.include_prompt else int(prompt_tokens),
            "layers": [_settings_of(layer) for layer in self.layers],
            "dimensions": self.model.truncate_dim,
            "prompt": prompt,
            "lower_case": bool(self.transformer.do_lower_case),
        }

    def check(self, embed: Callable[[Sequence[str]], Tensor], max_length: int) -> None:
        """Refuse the model unless `embed` gives the library's embeddings. This catches whatever a recipe lacks."""
        self.model.max_seq_length = max_length
        texts = [*_TRIAL_TEXTS, "my order " * (max_length // 4) + "a new card " * (max_length // 2)]  # One is cut.
        with without_autocast(_CPU):
            # One at a time, since padding on the left changes the library's result for some decoders.
            expected = self.model.encode(texts, batch_size=1, convert_to_tensor=True, show_progress_bar=False)
            found = embed(texts)
        tolerance = 1e-3 if product_precision(_CPU) == "highest" else 5e-2
        same_shape = found.shape == expected.shape
        if not (same_shape and ((found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()):
            raise _unsupported(
                self.backbone, "gets its embedding in sentence-transformers by a further step or setting"
            )


def load_published(backbone: str) -> PublishedModel | None:
    """Return None if `backbone` is no sentence-transformers model."""
    with loading(backbone) as source:
        # The library takes a file that it fails to fetch for one that does not exist. So these are fetched here, and
        # first: a cache that has the list of modules then has them too.
        for name in _SETTINGS:
            source.file(name)
        if listed := source.file(_MODULES):
            try:
                _check_modules(backbone, source, json.loads(listed.read_bytes()))
                return PublishedModel(backbone, source)
            except (LookupError, TypeError, RuntimeError) as error:
                raise ValueError(f"sentence-transformers cannot read its modules ({error!r}).") from error
        if source.may_have(_MODULES):
            raise UserError(
                f"The cached copy of {backbone} does not say how the model pools its tokens, and the Hugging Face Hub "
                "cannot be asked. Fit once with a network, or fetch the whole model with `hf download ORG/NAME`."
            )
    return None


def _check_modules(backbone: str, source: Source, modules: list[dict[str, str]]) -> None:
    """Refuse what no recipe can hold, before the library loads any of it."""
    for number, module in enumerate(modules):
        package, *_, kind = module["type"].split(".")
        allowed = [["Transformer"], ["Pooling"], [*LAYERS, "Dropout"]][min(number, 2)]
        if package != "sentence_transformers" or kind not in allowed:
            raise _unsupported(backbone, f"has {module['type']} as its module {number}")
        if kind == "Dense" and (config := source.file(f"{module['path']}/config.json")):
            # The library puts Tanh in the place of an activation that is not torch's.
            activation = json.loads(config.read_bytes()).get("activation_function", "torch.nn.Tanh")
            if not activation.startswith("torch.") or activation.rpartition(".")[2] not in ACTIVATIONS:
                raise _unsupported(backbone, f"has the activation {activation}")
    if len(modules) < 2:
        raise _unsupported(backbone, "has no Pooling module")


def _settings_of(layer: Any) -> dict[str, Any]:
    names = ("in_features", "out_features", "bias", "use_residual", "dimension")
    settings = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
    if hasattr(layer, "activation_function"):
        settings["activation"] = type(layer.activation_function).__name__
    return {"kind": type(layer).__name__, **settings}


def _unsupported(backbone: str, what: str) -> UserError:
    return UserError(
        f"{backbone} {what}, which a guard cannot follow. Choose another backbone, or wrap SentenceTransformer.encode "
        "in an Encoder of your own."
    )
