"""What `OODTracker` does with a module and loaders that are the user's own."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_ood.callbacks.extraction import BACKGROUND, Extract, ExtractedSupplies, Extraction
from lightning_ood.corpus.splits import check_ood_name
from lightning_ood.detectors import Detector
from lightning_ood.encoders.passes import Values
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.metrics.functional import linear_cka
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.evaluation import log_keys, measure
from lightning_ood.scoring.specs import Spec, views_of

log = logging.getLogger(__name__)


class OwnModuleTracking:
    """Fits and scores the detectors on what `extract` gives.

    Args:
        are_default: The user did not choose the detectors, so those that need logits are dropped if there are none.
    """

    def __init__(
        self,
        specs: Mapping[str, Spec],
        instances: Mapping[str, Detector],
        are_default: bool,
        extract: Extract | None,
        loaders: Mapping[str, Iterable[Any] | None],
        ood: Mapping[str, Iterable[Any]] | None,
        sizes: tuple[int | None, int | None],
    ) -> None:
        if not callable(extract) or not isinstance(ood, Mapping) or not ood:
            raise UserError(
                'With your own loaders, OODTracker needs `extract`, and an OOD set as ood={"name": loader}.'
            )
        for name in ood:
            check_ood_name(name, {BACKGROUND, *ood} - {name})
        for name, spec in specs.items():
            if odd := [view for view in views_of(spec) if view.source not in ("pre", "ft")]:
                raise UserError(f"The detector {name!r} reads {odd[0]}, which `extract` cannot give. Leave it out.")
        detectors = DetectorSet(specs, instances)
        wanted = {name: bool(detectors.views(name)) for name in ("train", "validation", "test")}
        wanted[BACKGROUND] = BACKGROUND in detectors.needs
        if missing := [name for name, is_wanted in wanted.items() if is_wanted and loaders[name] is None]:
            raise UserError(f"These detectors need the loader `{missing[0]}`. Give it to OODTracker.")
        used = {name: loader for name, loader in loaders.items() if wanted[name] and loader is not None} | dict(ood)
        self.extraction = Extraction(extract, used, {name: sizes[name == "train"] for name in used})
        self._specs, self._instances, self._are_default, self.sets = dict(specs), instances, are_default, list(ood)

    def measure(self, module: Any, placement: Placement, step: int) -> dict[str, float]:
        extraction, found = self.extraction, self.extraction.run(module, placement)
        if not step:
            views = {view for spec in self._specs.values() for view in views_of(spec) if view.source == "pre"}
            kept = {"features", *(view.output for view in views)}
            extraction.remember(
                {name: {key: rows for key, rows in values.items() if key in kept} for name, values in found.items()}
            )
        detectors = DetectorSet(self._usable(found), self._instances)
        if placement.rank:
            return {}
        features = {name: extraction.views_of(name, values, detectors.views(name)) for name, values in found.items()}
        labels = found.get("train", {}).get("labels")
        supplies = ExtractedSupplies(module, extraction, found)
        fitted_on = (
            features.get("train", {}),
            None if labels is None else labels.tolist(),
            features.get("validation", {}),
        )
        detectors.fit(*fitted_on, placement.device, supplies)
        metrics = measure({name: detectors.score(features[name]) for name in ("test", *self.sets)})
        test, before = found["test"], extraction.before["test"] if extraction.has_past("test") else None
        accuracy = None
        if {"logits", "labels"} <= set(test) and not extraction.has_named_labels:
            accuracy = float((test["logits"].argmax(1) == test["labels"]).double().mean())
        drift = linear_cka(before["features"], test["features"]) if before else None
        return log_keys("track", {**metrics, "accuracy": accuracy}) | log_keys("cka", {"features": drift})

    def _usable(self, found: Mapping[str, Values]) -> dict[str, Spec]:
        """Leave out for good the detectors whose views this run turns out not to have."""
        test, has_past = found["test"], all(map(self.extraction.has_past, found))
        for name, spec in list(self._specs.items()):
            outputs = {"logits" if view.output == "penultimate" else view.output for view in views_of(spec)}
            if lacking := (outputs & {"logits", "log_length"}) - set(test):
                if not self._are_default:
                    raise UserError(f"The detector {name!r} needs {min(lacking)!r}. Have `extract` return that too.")
                del self._specs[name]
            elif not has_past and any(view.source == "pre" for view in views_of(spec)):
                log.warning(
                    "%s is not tracked: the checkpoint has no features of these rows from before training.", name
                )
                del self._specs[name]
        return self._specs
