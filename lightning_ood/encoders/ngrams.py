"""Character n-grams as an encoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_ood.encoders.base import Encoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.wording import ngram_features


class CharacterNgrams(Encoder):
    """Describes a text's spelling. It knows nothing of meaning, but copes with typos, product names and any script."""

    views = ("ngrams",)

    def encode(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        return {"ngrams": ngram_features(texts)}

    def runs_concurrently(self, placement: Placement) -> bool:
        return True

    def save(self, folder: Path) -> None:
        """There is nothing to save."""

    @classmethod
    def load(cls, folder: Path, **settings: Any) -> Self:
        return cls()
