"""The training texts that a guard keeps if it is asked to."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_ood.catalogue.benchmark import Label
from lightning_ood.detectors.search import nearest
from lightning_ood.guard.verdicts import Neighbour
from lightning_ood.scoring.views import View

VIEW = View("pre", "last_avg")


@dataclass(frozen=True)
class TrainingTexts:
    """`features` has each text's `VIEW`, scaled to length one."""

    texts: list[str]
    labels: list[Label | None]
    features: Tensor

    def nearest_to(self, features: Tensor, count: int) -> list[list[Neighbour]]:
        distances, rows = nearest(normalize(features.double()), self.features, min(count, len(self.texts)))
        similarities = torch.clamp(1 - distances.square() / 2, -1, 1)
        return [
            [Neighbour(self.texts[row], self.labels[row], value) for row, value in zip(found, values, strict=True)]
            for found, values in zip(rows.tolist(), similarities.tolist(), strict=True)
        ]
