"""A guard as safetensors and JSON. `docs/guard.md` describes the format, which every later release must read."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn

from lightning_ood.encoding.encoder import Encoder
from lightning_ood.encoding.placement import Placement
from lightning_ood.encoding.pooling import HEAD_POOLING
from lightning_ood.errors import UserError
from lightning_ood.guard import neighbours
from lightning_ood.guard.calibration import Calibration
from lightning_ood.guard.neighbours import TrainingTexts
from lightning_ood.guard.scorer import Scorer
from lightning_ood.identity import describe_class
from lightning_ood.runs import saved
from lightning_ood.scoring.panel import Panel
from lightning_ood.scoring.specs import Spec

KIND = "guard"
_TENSORS, _TEXTS = "tensors.safetensors", "texts.json"

log = logging.getLogger(__name__)


def save(scorer: Scorer, calibration: Calibration, folder: Path) -> None:
    saved.write(folder, KIND, lambda parts: _fill(scorer, calibration, parts))


def _fill(scorer: Scorer, calibration: Calibration, parts: Path) -> dict[str, Any]:
    tensors = {"calibration": torch.from_numpy(calibration.scores), "seen": scorer.seen}
    tensors |= scorer.panel.detectors.state_dict(prefix="detectors.")
    homes = {encoder: name for name, encoder in sorted(scorer.encoders.items())}
    for encoder, name in homes.items():
        encoder.save(parts / name)
        if encoder.linear is not None:
            tensors |= encoder.linear.state_dict(prefix=f"linear.{name}.")
    if kept := scorer.training_texts:
        tensors["texts"] = kept.features
        (parts / _TEXTS).write_text(json.dumps({"texts": kept.texts, "labels": kept.labels}), encoding="utf-8")
    save_file({key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}, parts / _TENSORS)
    return {
        "classes": scorer.classes,
        "guarantee": calibration.guarantee,
        "calibration_size": len(calibration),
        "precision": scorer.placement.precision,
        "detector": {"name": scorer.detector, "parts": scorer.part_names, "spec": scorer.panel.specs[scorer.detector]},
        "sources": {name: homes[encoder] for name, encoder in scorer.encoders.items()},
        "max_length": {name: encoder.max_length for encoder, name in homes.items()},
        "tokenizers": {name: encoder.content["tokenizer"] for encoder, name in homes.items()},
        "poolings": {"linear": HEAD_POOLING, "texts": neighbours.VIEW.output},
    }


def read(folder: Path, allow_user_classes: bool) -> tuple[Scorer, Calibration]:
    def build(manifest: Mapping[str, Any], parts: Path) -> tuple[Scorer, Calibration]:
        tensors = _tensors(parts)
        panel, calibration = _detector(manifest, tensors, folder, allow_user_classes)
        return _scorer(manifest, parts, tensors, panel), calibration

    return saved.load(folder, KIND, build)


def read_detector(folder: Path, allow_user_classes: bool) -> tuple[Panel, Calibration]:
    """Without the models, for a caller that has the features."""
    return saved.load(folder, KIND, lambda found, parts: _detector(found, _tensors(parts), folder, allow_user_classes))


def _tensors(parts: Path) -> dict[str, Tensor]:
    return load((parts / _TENSORS).read_bytes())


def _detector(
    manifest: Mapping[str, Any], tensors: Mapping[str, Tensor], folder: Path, allow_user_classes: bool
) -> tuple[Panel, Calibration]:
    panel = _panel(manifest["detector"]["name"], manifest["detector"]["spec"], folder, allow_user_classes)
    panel.detectors.load_state_dict(_under("detectors.", tensors))
    return panel, Calibration(tensors["calibration"].numpy(), manifest["guarantee"])


def _scorer(manifest: Mapping[str, Any], parts: Path, tensors: Mapping[str, Tensor], panel: Panel) -> Scorer:
    classes = manifest["classes"]
    stored = {
        name: _encoder(parts, name, manifest, tensors) for name in ("pre", "ft") if name in manifest["max_length"]
    }
    encoders = {source: stored[name] for source, name in manifest["sources"].items()}
    if classes and len(classes) != encoders["ft"].num_classes:
        raise saved.damaged(parts.parent / "guard.json", f"its model has {encoders['ft'].num_classes} classes")
    kept = None
    if "texts" in tensors:
        kept = TrainingTexts(**json.loads((parts / _TEXTS).read_bytes()), features=tensors["texts"])
    placement = Placement(precision=manifest["precision"])
    return Scorer(encoders, panel, manifest["detector"]["parts"], classes, placement, tensors["seen"], kept)


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def _encoder(parts: Path, name: str, manifest: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Encoder:
    folder = (parts / name).resolve(strict=True)  # Anything but a folder would be looked for on the Hub.
    # Transformers leaves two labels out of a config as the usual number, and BART would then take three.
    labels = None if "id2label" in json.loads((folder / "config.json").read_bytes()) else 2
    encoder = Encoder(str(folder), labels, manifest["max_length"][name], use_safetensors=True)
    encoder.check_as_saved(folder, manifest["tokenizers"][name])
    if head := _under(f"linear.{name}.", tensors):
        encoder.linear = nn.Linear(head["weight"].shape[1], head["weight"].shape[0], device="meta")
        encoder.linear.load_state_dict(head, assign=True)
    return encoder


def _class_paths(spec: Spec) -> set[str]:
    return set().union(*map(_class_paths, spec["fuse"])) if "fuse" in spec else {str(spec["class_path"])}


def _panel(name: str, spec: Spec, folder: Path, allow_user_classes: bool) -> Panel:
    foreign = sorted(path for path in _class_paths(spec) if "." in path)
    if foreign and not allow_user_classes:
        raise UserError(
            f"The guard in {folder} would import and run {', '.join(foreign)}. If you trust it, allow that with "
            "--allow_user_classes, or Guard.load(..., allow_user_classes=True)."
        )
    panel = Panel({name: spec})
    sources = {found["class_path"]: found.get("source") for found in map(describe_class, map(type, panel.detectors))}
    for part in panel.parts:
        if part.get("source") != sources.get(part["class_path"]):
            log.warning(
                "%s has changed since the guard was fitted. Recalibrate if its scores have.", part["class_path"]
            )
    return panel
