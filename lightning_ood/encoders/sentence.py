"""A Hugging Face encoder as its publisher meant it: with the embedding that sentence-transformers gives."""

from collections.abc import Collection
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save_file
from tokenizers import normalizers
from torch import Tensor

from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.passes import Values
from lightning_ood.encoders.pooling import MIDDLE
from lightning_ood.encoders.pretrained import load_config, weights_digest
from lightning_ood.encoders.published import load_published
from lightning_ood.encoders.recipe import MEAN_ONLY, Embedder, Recipe, upgraded
from lightning_ood.errors import UserError
from lightning_ood.files import digest

SENTENCE = "sentence"
_LAYERS = "layers.safetensors"


class SentenceEncoder(HuggingFaceEncoder):
    """Its view `sentence` is what `SentenceTransformer.encode` gives. A model for which it would not be is refused.

    For a model that is not a sentence-transformers model, that view is the mean of the last layer.

    Args:
        recipe: That of a saved encoder. By default the model's own files give it.
    """

    views = (SENTENCE, MIDDLE)

    def __init__(self, backbone: str, max_length: int = 512, recipe: Recipe | None = None, **options: Any) -> None:
        published = None
        if recipe is None:
            load_config(backbone)  # A model that cannot be found is refused before anything else is asked for.
            published = load_published(backbone)
        if published:
            max_length = min(max_length, published.max_length)
        super().__init__(backbone, 2, max_length, **options)
        self.backbone = backbone
        if published:
            self._follow(published.recipe(), published.layers.state_dict())
            if self.lengths([""])[0] >= self.max_length:
                raise UserError(f"The prompt of {backbone} leaves no room for text. Raise max_length.")
            published.check(lambda texts: self.encode(texts)[SENTENCE], self.max_length)
        elif recipe:
            self._follow(*upgraded(recipe, load_file(Path(backbone) / _LAYERS), self.causal))
        else:
            self._follow(MEAN_ONLY, {})

    def _follow(self, recipe: Recipe, weights: dict[str, Tensor]) -> None:
        self.recipe, self.prompt = recipe, recipe["prompt"]
        self.embedder = Embedder(recipe, weights)
        if recipe["lower_case"]:
            self._read_in_lower_case()
        self._add_recipe_to_fingerprint()

    def _add_recipe_to_fingerprint(self) -> None:
        self.fingerprint = digest([self.fingerprint, self.recipe, weights_digest(self.embedder)])

    def _read_in_lower_case(self) -> None:
        """As a rule of the tokenizer, so that an export has it too."""
        if not self.tokenizer.is_fast:
            raise UserError(f"{self.backbone} asks for lower case, which needs a tokenizer.json. Choose another model.")
        backend = self.tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        self.content["tokenizer"] = self.tokenizer_digest()

    def with_weights_of(self, tuned: HuggingFaceEncoder) -> Self:
        """Return a new encoder like this one, with the weights of a fine-tuned copy of its model."""
        encoder = deepcopy(self, {id(self.plain): None})  # `plain` holds a copy of the old weights.
        encoder.model.base_model.load_state_dict(tuned.unadapted(merged=True).model.base_model.state_dict())
        encoder.identify()
        encoder._add_recipe_to_fingerprint()
        return encoder

    def save(self, folder: Path) -> dict[str, Any]:
        save_file({key: value.cpu() for key, value in self.embedder.layers.state_dict().items()}, folder / _LAYERS)
        return super().save(folder) | {"recipe": self.recipe}

    @classmethod
    def load(cls, folder: Path, **settings: Any) -> Self:
        folder = folder.resolve(strict=True)
        encoder = cls(str(folder), settings["max_length"], settings["recipe"], use_safetensors=True)
        encoder.check_as_saved(folder, settings["tokenizer"])
        return encoder

    def poolings(self, outputs: Collection[str]) -> set[str]:
        return {self.embedder.reads if name == SENTENCE else name for name in super().poolings(outputs)}

    def _chosen(self, values: Values, lengths: Tensor, outputs: Collection[str]) -> Values:
        if SENTENCE in outputs:
            values[SENTENCE] = self.embedder(values[self.embedder.reads], lengths)
        return super()._chosen(values, lengths, outputs)
