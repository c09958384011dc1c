"""Detectors that are given as objects, which a spec can only point to."""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from lightning_ood.corpus.splits import check_name
from lightning_ood.detectors import Detector, Fusion
from lightning_ood.errors import UserError
from lightning_ood.scoring.specs import Spec


def split_off_instances(entries: Iterable[Any]) -> tuple[list[Any], dict[str, Detector]]:
    """Return the names and settings among `entries`, and the instances by their names."""
    written, instances = [], dict[str, Detector]()
    for entry in entries:
        if isinstance(entry, Detector):
            plain = type(entry).__name__.lower()
            names = (f"{plain}_{number}" if number > 1 else plain for number in count(1))
            entry = next(name for name in names if name not in instances), entry
        if isinstance(entry, str | Mapping):
            written.append(entry)
            continue
        name, detector = entry if isinstance(entry, tuple) and len(entry) == 2 else ("detector", entry)
        check_name("a detector", name, instances)
        if not isinstance(detector, Detector) or isinstance(detector, Fusion):
            raise UserError(
                f"{detector!r:.60} is no detector that reads features. Give an instance of a subclass of "
                "lightning_ood.detectors.Detector. Write a fusion as a dict with `name` and `fuse`."
            )
        instances[name] = detector
    return written, instances


def spec_of_instance(name: str, detector: Detector) -> Spec:
    return {"instance": name, "view": [detector.usual_view], "combine": "concatenate"}
