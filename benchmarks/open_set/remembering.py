"""An encoder for benchmarks that score the same texts many times."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_ood.encoders import Encoder
from lightning_ood.encoders.placement import Placement


class Remembering(Encoder):
    """Gives the features of another encoder, and computes them only once for each text."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.views, self.known = encoder, encoder.views, dict[str, Any]()

    def encode(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        if new := [text for text in dict.fromkeys(texts) if text not in self.known]:
            values = self.encoder.values(new, self.views, Placement())
            self.known |= zip(new, zip(*(values[view] for view in self.views), strict=True), strict=True)
        return {view: torch.stack([self.known[text][at] for text in texts]) for at, view in enumerate(self.views)}

    def save(self, folder: Path) -> None:
        raise NotImplementedError

    @classmethod
    def load(cls, folder: Path, **settings: Any) -> "Remembering":
        raise NotImplementedError
