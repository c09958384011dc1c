"""What some detectors need for fitting, beside the training features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from lightning_ood.catalogue.background import background_texts
from lightning_ood.detectors.base import Head
from lightning_ood.encoders.placement import Placement
from lightning_ood.scoring.views import Features, View, encode


class Supplies(Protocol):
    """It is asked only if a detector has the need."""

    def head(self) -> Head: ...

    def background(self, views: Sequence[View]) -> Features: ...


@dataclass
class ModelSupplies:
    """Takes them from our own models, in this process alone. `size` limits the background's texts."""

    sources: Mapping[str, Any]
    placement: Placement
    size: int | None = None

    def head(self) -> Head:
        source = self.sources["ft"]
        return Head(*getattr(source, "encoder", source).last_layer())  # A frozen encoder is wrapped in its cache.

    def background(self, views: Sequence[View]) -> Features:
        alone = replace(self.placement, rank=0, world_size=1)
        return encode(background_texts()[: self.size], views, self.sources, alone, "Encoding the background")
