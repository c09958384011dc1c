"""Several named detectors, fitted and scored together."""

import json
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from lightning_ood.detectors import Detector, Fusion
from lightning_ood.scoring.specs import Spec, build, views_of
from lightning_ood.scoring.views import Features, View


def _key(spec: Spec) -> str:
    return json.dumps(spec, sort_keys=True)


class Panel:
    """A part that several detectors share, as `md_ft` and `gnome` do, is fitted and scored once.

    Detectors on views learn from the training split, and fusions from their parts' scores on the validation split.
    """

    def __init__(self, specs: Mapping[str, Spec]) -> None:
        self.specs = dict(specs)
        self._nodes: dict[str, tuple[Spec, Detector]] = {}  # Parts come before the fusions that read them.
        for spec in specs.values():
            self._add(spec)
        # Its `state_dict` is all that was learnt. Stored guards depend on the order.
        self.detectors = nn.ModuleList(detector for _, detector in self._nodes.values())
        self.parts = [spec for spec, _ in self._nodes.values() if "view" in spec]

    def _add(self, spec: Spec) -> None:
        for part in spec.get("fuse", []):
            self._add(part)
        self._nodes.setdefault(_key(spec), (spec, build(spec)))

    def views(self, split: str) -> set[View]:
        """The views that the detectors read on a split, which may be none."""
        specs: Iterable[Spec] = self.specs.values()
        if split == "train":
            specs = [spec for spec, detector in self._nodes.values() if "view" in spec and detector.learns]
        elif split == "validation":
            specs = [spec for spec in specs if "fuse" in spec]
        elif split == "calibration":
            specs = []
        return {view for spec in specs for view in views_of(spec)}

    def fit(self, train: Features, labels: list[int] | None, validation: Features) -> None:
        scores: dict[str, Tensor] = {}
        for spec, detector in self._nodes.values():
            if "fuse" in spec:
                detector.fit(self._input(spec, validation, scores))
            elif detector.learns:
                detector.fit(self._input(spec, train, scores), labels)

    def score(self, features: Features) -> dict[str, Tensor]:
        scores: dict[str, Tensor] = {}
        return {name: self._score(spec, features, scores) for name, spec in self.specs.items()}

    def explain(self, name: str, features: Features) -> tuple[Tensor, Tensor]:
        """One detector's scores and, for each row, the position in `parts` of the one that raised it most."""
        scores: dict[str, Tensor] = {}

        def most_alarmed(spec: Spec) -> Tensor:
            fusion = self._nodes[_key(spec)][1]
            if "fuse" not in spec or not isinstance(fusion, Fusion):
                return torch.full_like(total, self.parts.index(spec), dtype=torch.long)
            top = fusion.terms(self._input(spec, features, scores)).argmax(1, keepdim=True)
            return torch.stack([most_alarmed(part) for part in spec["fuse"]], dim=1).gather(1, top)[:, 0]

        total = self._score(self.specs[name], features, scores)
        return total, most_alarmed(self.specs[name])

    def _score(self, spec: Spec, features: Features, scores: dict[str, Tensor]) -> Tensor:
        key = _key(spec)
        if key not in scores:
            scores[key] = self._nodes[key][1].score(self._input(spec, features, scores))
        return scores[key]

    def _input(self, spec: Spec, features: Features, scores: dict[str, Tensor]) -> Tensor:
        if "fuse" in spec:
            return torch.stack([self._score(part, features, scores) for part in spec["fuse"]], dim=1)
        # Always a copy, so that a detector that works in place cannot spoil another's features.
        parts = [features[view] for view in views_of(spec)]
        return torch.stack(parts).mean(0) if spec["combine"] == "average" else torch.cat(parts, dim=1)
