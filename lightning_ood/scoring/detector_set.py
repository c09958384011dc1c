"""Several named detectors, fitted and scored together."""

import json
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ood.detectors import KNN, LOF, Detector, Fusion, WhitenedKNN
from lightning_ood.encoders.devices import FREE_THE_GPU, if_out_of_memory
from lightning_ood.scoring.specs import Spec, build, views_of
from lightning_ood.scoring.supplies import Supplies
from lightning_ood.scoring.views import LOGITS, Features, View

CPU = torch.device("cpu")


def _key(spec: Spec) -> str:
    return json.dumps(spec, sort_keys=True)


def _place_of(detector: nn.Module, device: torch.device) -> torch.device:
    """Only neighbour searches gain from a GPU. A user's class may need a CPU, and Apple's GPUs have no float64."""
    return device if type(detector) in (KNN, WhitenedKNN, LOF) and device.type == "cuda" else CPU


class DetectorSet:
    """Named detectors. A shared part is fitted and scored once: `md_ft`, for example, is also a part of `gnome`.

    Detectors on views learn from the training split, and fusions from their parts' scores on the validation split.
    """

    def __init__(self, specs: Mapping[str, Spec], instances: Mapping[str, Detector] | None = None) -> None:
        """A spec with the key `instance` stands for a copy of that one of `instances`."""
        self.specs, self._instances = dict(specs), instances or {}
        self._nodes: dict[str, tuple[Spec, Detector]] = {}  # Parts come before the fusions that read them.
        for spec in specs.values():
            self._add(spec)
        # The `state_dict` of this list holds all that was learnt. Stored guards depend on its order.
        self.detectors = nn.ModuleList(detector for _, detector in self._nodes.values())
        self.parts = [spec for spec, _ in self._nodes.values() if "view" in spec]

    def _add(self, spec: Spec) -> None:
        for part in spec.get("fuse", []):
            self._add(part)
        detector = deepcopy(self._instances[spec["instance"]]) if "instance" in spec else build(spec)
        self._nodes.setdefault(_key(spec), (spec, detector))

    @property
    def needs(self) -> set[str]:
        return {need for _, detector in self._nodes.values() for need in detector.needs}

    def views(self, split: str) -> set[View]:
        """Return the views that the detectors read on a split, which may be none."""
        specs: Iterable[Spec] = self.specs.values()
        if split == "train":
            specs = [spec for spec, detector in self._nodes.values() if "view" in spec and detector.learns]
        elif split == "validation":
            specs = [spec for spec in specs if "fuse" in spec]
        elif split == "calibration":
            specs = []
        return {view for spec in specs for view in views_of(spec)}

    def detector_of(self, part: Spec) -> Detector:
        return self._nodes[_key(part)][1]

    def search_on(self, device: torch.device) -> None:
        """Move the fitted neighbour searches to the model's device."""
        for detector in self.detectors:
            detector.to(_place_of(detector, device))

    def fit(
        self,
        train: Features,
        labels: list[int] | None,
        validation: Features,
        device: torch.device = CPU,
        supplies: Supplies | None = None,
    ) -> None:
        """Fit every detector. Those that search for neighbours do so on `device`."""
        scores: dict[str, Tensor] = {}
        for spec, detector in self._nodes.values():
            if "fuse" in spec:
                detector.fit(self._input(spec, validation, scores))
            elif detector.learns:
                further: dict[str, Any] = {}
                if supplies and "head" in detector.needs:
                    further["head"] = supplies.head()
                if supplies and "background" in detector.needs:
                    further["background"] = read_views(spec, supplies.background(views_of(spec)))
                with if_out_of_memory(FREE_THE_GPU):
                    detector.fit(self._input(spec, train, scores).to(_place_of(detector, device)), labels, **further)

    def score(self, features: Features) -> dict[str, Tensor]:
        scores: dict[str, Tensor] = {}
        return {name: self._score(spec, features, scores) for name, spec in self.specs.items()}

    def explain(self, name: str, features: Features) -> tuple[Tensor, Tensor]:
        """Return one detector's scores and, for each row, the position in `parts` of the part that added the most."""
        scores: dict[str, Tensor] = {}

        def most_alarmed(spec: Spec) -> Tensor:
            fusion = self.detector_of(spec)
            if "fuse" not in spec or not isinstance(fusion, Fusion):
                return torch.full_like(total, self.parts.index(spec), dtype=torch.long)
            top = fusion.terms(self._input(spec, features, scores)).argmax(1, keepdim=True)
            return torch.stack([most_alarmed(part) for part in spec["fuse"]], dim=1).gather(1, top)[:, 0]

        total = self._score(self.specs[name], features, scores)
        return total, most_alarmed(self.specs[name])

    def _score(self, spec: Spec, features: Features, scores: dict[str, Tensor]) -> Tensor:
        key = _key(spec)
        if key not in scores:
            scores[key] = self.detector_of(spec).score(self._input(spec, features, scores))
        return scores[key]

    def _input(self, spec: Spec, features: Features, scores: dict[str, Tensor]) -> Tensor:
        if "fuse" in spec:
            return torch.stack([self._score(part, features, scores) for part in spec["fuse"]], dim=1)
        return read_views(spec, features)


def training_classes(labels: list[int] | None, features: Features) -> list[int] | None:
    """Return the classes that detectors learn from: the labels, or else what a given classifier predicts."""
    return labels or (features[LOGITS].argmax(1).tolist() if LOGITS in features else None)


def read_views(part: Spec, features: Features) -> Tensor:
    """Return the input of a detector: its view, or its several views combined."""
    views = [features[view] for view in views_of(part)]
    if len(views) == 1:
        return views[0]
    return torch.stack(views).mean(0) if part["combine"] == "average" else torch.cat(views, dim=1)
