"""The training texts that a guard keeps if it is asked to, and the search for the nearest ones."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_ood.corpus.splits import Label
from lightning_ood.detectors.search import nearest
from lightning_ood.guard.data import GuardData
from lightning_ood.guard.plan import Plan
from lightning_ood.guard.verdicts import Neighbour
from lightning_ood.texts import copy_key


@dataclass(frozen=True)
class TrainingTexts:
    """`features` has a row for each text, scaled to length one."""

    texts: list[str]
    labels: list[Label | None]
    features: Tensor

    @classmethod
    def of(cls, data: GuardData, plan: Plan) -> "TrainingTexts | None":
        if not data.texts or not plan.neighbour_view:
            return None
        train = data.splits["train"]
        first_rows = {key: row for row, key in reversed(list(enumerate(train.keys.tolist())))}
        rows = [first_rows[copy_key(text)] for text in data.texts]
        labels: list[Label | None] = [None] * len(rows)
        if plan.classes and train.labels is not None:
            named = [*plan.classes, *plan.out_of_scope[:1]]  # The position of `OUT_OF_SCOPE` is the last.
            labels = [named[label] for label in train.labels[rows].tolist()]
        return cls(data.texts, labels, normalize(train.features[plan.neighbour_view][rows]))

    def nearest_to(self, features: Tensor, count: int) -> list[list[Neighbour]]:
        distances, rows = nearest(normalize(features.double()), self.features, min(count, len(self.texts)))
        similarities = torch.clamp(1 - distances.square() / 2, -1, 1)
        return [
            [Neighbour(self.texts[row], self.labels[row], value) for row, value in zip(found, values, strict=True)]
            for found, values in zip(rows.tolist(), similarities.tolist(), strict=True)
        ]
