"""A guard as safetensors and JSON. `docs/guard.md` describes the format, which every later release must read."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import load, load_file, save_file
from torch import Tensor

from lightning_ood import encoders, wording
from lightning_ood.corpus.out_of_scope import out_of_scope_labels
from lightning_ood.encoders.base import Encoder
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.calibration import Calibration
from lightning_ood.guard.data import COLUMNS, SPLITS, GuardData, LabelledFeatures, LeftOut
from lightning_ood.guard.neighbours import TrainingTexts
from lightning_ood.guard.plan import Plan
from lightning_ood.guard.requests import Reader
from lightning_ood.guard.scorer import Scorer
from lightning_ood.heads import LinearHead
from lightning_ood.identity import as_recorded, describe_class, find_class
from lightning_ood.kernel import KernelHead
from lightning_ood.runs import saved
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.specs import Spec
from lightning_ood.scoring.views import LOGITS, View

KIND = "guard"
_TENSORS, _FEATURES, _TEXTS = "tensors.safetensors", "features.safetensors", "texts.json"
_TRIAL_TEXTS = ["Where is the order that I placed?", "Größe 42, 注文"]

Manifest = Mapping[str, Any]

log = logging.getLogger(__name__)


def save(state: GuardState, folder: Path) -> None:
    saved.write(folder, KIND, lambda parts: _write_parts(state, parts))


def read(folder: Path, allow_user_classes: bool) -> GuardState:
    return saved.load(folder, KIND, lambda manifest, parts: _read_parts(manifest, parts, allow_user_classes))


def packed(state: GuardState) -> dict[str, bytes]:
    """Return the content of each file that `save` would write, by its relative name."""
    with TemporaryDirectory() as folder:
        save(state, Path(folder))
        files = sorted(filter(Path.is_file, Path(folder).rglob("[!.]*")))
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def unpacked(files: Mapping[str, bytes]) -> GuardState:
    """Undo `packed`. Whoever unpickles trusts the source, so users' classes are allowed."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows cannot delete a file that is mapped.
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return read(Path(folder), allow_user_classes=True)


def read_detector(folder: Path) -> tuple[DetectorSet, Calibration]:
    """Read a trusted guard without its encoders, for a caller that has the features."""
    return saved.load(folder, KIND, lambda manifest, parts: _detector(manifest, load((parts / _TENSORS).read_bytes())))


def _write_parts(state: GuardState, parts: Path) -> dict[str, Any]:
    """Write the guard's files, and return its manifest."""
    scorer, calibration, data = state
    plan = scorer.plan
    folders = {encoder: source for source, encoder in sorted(scorer.encoders.items())}
    described = {
        name: _as_base(encoder, folders) or _write_encoder(encoder, parts / name) for encoder, name in folders.items()
    }
    tensors = {"calibration": torch.from_numpy(calibration.scores), "seen": data.seen}
    tensors |= scorer.detector_set.detectors.state_dict(prefix="detectors.")
    if scorer.head is not None:
        tensors |= scorer.head.state_dict(prefix="head.")
    if data.left_out:
        tensors |= {f"left_out.{name}": values for name, values in data.left_out._asdict().items()}
    if kept := scorer.training_texts:
        tensors["texts"] = kept.features
        (parts / _TEXTS).write_text(json.dumps({"texts": kept.texts, "labels": kept.labels}), encoding="utf-8")
    save_file({key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}, parts / _TENSORS)
    if data.splits:
        _write_features(data.splits, parts / _FEATURES)
    return {
        "trial_scores": _trial_scores(scorer) if _users_classes(plan.spec, described) else None,
        "classes": plan.classes,
        "out_of_scope": list(plan.out_of_scope),
        "fingerprint": state.fingerprint,
        "parent": data.parent,
        "ancestors": list(data.ancestors),
        "rows_not_kept": data.rows_not_kept,
        "alpha": calibration.alpha,
        "guarantee": calibration.guarantee,
        "calibration_size": len(calibration),
        "precision": scorer.placement.precision,
        "detector": {"name": plan.detector, "parts": plan.part_names, "spec": plan.spec},
        "sources": {source: folders[encoder] for source, encoder in scorer.encoders.items()},
        "encoders": described,
        "head_view": plan.head_view and str(plan.head_view),
        "neighbour_view": plan.neighbour_view and str(plan.neighbour_view),
        "kernel_views": list(map(str, plan.kernel_views)),
        "reader": plan.reader and {"version": wording.VERSION, **plan.reader.settings()},
    }


def _as_base(encoder: Encoder, folders: Mapping[Encoder, str]) -> dict[str, Any] | None:
    """An encoder that is another without its adapters needs no files."""
    adapted = [
        name for other, name in folders.items() if isinstance(encoder, HuggingFaceEncoder) and encoder.is_base_of(other)
    ]
    return describe_class(type(encoder)) | {"base_of": adapted[0]} if adapted else None


def _write_encoder(encoder: Encoder, folder: Path) -> dict[str, Any]:
    kind = describe_class(type(encoder))
    find_class(kind["class_path"], encoders, Encoder)  # A class that is defined inside a function could not be loaded.
    folder.mkdir()
    if "source" not in kind:
        return kind | {"settings": encoder.save(folder) or {}}
    if type(encoder).__module__ == "__main__":
        log.warning("Only this script can load the guard. Move %s into a module that it imports.", kind["class_path"])
    return kind | {"settings": _save_users_encoder(encoder, folder)}


def _save_users_encoder(encoder: Encoder, folder: Path) -> dict[str, Any]:
    """Save the encoder and return its settings, after checking that loading gives the same features back."""
    name, placement = type(encoder).__name__, Placement()
    try:
        settings = json.loads(json.dumps(encoder.save(folder) or {}, allow_nan=False))
        moved = folder.rename(folder.with_name("moved"))  # A guard's folder may be moved, too.
        again = type(encoder).load(moved, **settings).values(_TRIAL_TEXTS, encoder.views, placement)
        moved.rename(folder)
    except Exception as error:  # A user's class can fail in any way.
        raise UserError(
            f"{name} cannot be saved and loaded again: {error!r}. Its `save` must return None or a dict of JSON "
            "values, and the class method `load` must return the encoder from those and the files in its folder."
        ) from error
    for view, values in encoder.values(_TRIAL_TEXTS, encoder.views, placement).items():
        if values.shape != again[view].shape or not torch.allclose(values, again[view], rtol=1e-3, atol=1e-4):
            raise UserError(f"{name} gives other features once it is saved and loaded. Save all that it needs.")
    return dict(settings)


def _write_features(splits: Mapping[str, LabelledFeatures], path: Path) -> None:
    tensors = {
        f"{name}/{column}": values.contiguous().numpy()
        for name, split in splits.items()
        for column, values in [*split.features.items(), *split.columns.items()]
    }
    save_arrays(tensors, path)  # As arrays they need no copy, even where two views share their memory.


def _read_features(path: Path) -> dict[str, LabelledFeatures]:
    """The file is memory-mapped, so the features take no memory until the guard is built again."""
    tensors, splits = load_file(path) if path.is_file() else {}, {}
    for name in SPLITS:
        if own := _under(f"{name}/", tensors):
            columns = {column: own.pop(column) for column in COLUMNS if column in own}
            splits[name] = LabelledFeatures({View.parse(view): values for view, values in own.items()}, **columns)
    return splits


def _read_parts(manifest: Manifest, parts: Path, allow_user_classes: bool) -> GuardState:
    tensors = load((parts / _TENSORS).read_bytes())
    if manifest["format"] == 1:
        manifest, tensors = _from_format_1(manifest, tensors)
    foreign = _users_classes(manifest["detector"]["spec"], manifest["encoders"])
    if foreign and not allow_user_classes:
        raise UserError(
            f"The guard in {parts.parent} would import and run {', '.join(foreign)}. If you trust it, allow that with "
            "--allow_user_classes, or Guard.load(..., allow_user_classes=True)."
        )
    detector_set, calibration = _detector(manifest, tensors)
    plan = _plan(manifest)
    if manifest["format"] < 3 and (reserved := out_of_scope_labels(map(str, plan.classes or []), None)):
        log.warning(
            "An earlier release made a class of %r, so this guard accepts such texts. To have them rejected, name it "
            "as the out_of_scope_label in `update`, or fit again.",
            reserved[0],
        )
    bases = {name: described["base_of"] for name, described in manifest["encoders"].items() if "base_of" in described}
    loaded: dict[str, Any] = {
        name: _read_encoder(described, parts / name)
        for name, described in manifest["encoders"].items()
        if name not in bases
    }
    loaded |= {name: loaded[adapted].unadapted() for name, adapted in bases.items()}
    sources = {view.source: loaded[manifest["sources"][view.source]] for view in sorted(plan.views())}
    head = _head(plan, _under("head.", tensors))
    if plan.classes and (found := (head or sources[LOGITS.source]).num_classes) != len(plan.classes):
        raise saved.damaged(parts.parent / "guard.json", f"its model has {found} classes")
    kept = None
    if "texts" in tensors:
        kept = TrainingTexts(**json.loads((parts / _TEXTS).read_bytes()), features=tensors["texts"])
    scorer = Scorer(plan, sources, head, detector_set, Placement(precision=manifest["precision"]), kept)
    if manifest.get("trial_scores") and not _gives_its_trial_scores(scorer, calibration, manifest["trial_scores"]):
        raise UserError(
            f"The guard in {parts.parent} gives other scores than when it was saved, so its threshold no longer holds. "
            f"Put back the earlier code of {', '.join(foreign)} and of what it uses, or fit the guard again."
        )
    data = GuardData(
        splits=_read_features(parts / _FEATURES),
        guarantee=manifest["guarantee"],
        seen=tensors["seen"].sort().values,
        texts=kept.texts if kept else None,
        left_out=LeftOut(**_under("left_out.", tensors)) if plan.kernel_views else None,
        ancestors=tuple(manifest.get("ancestors") or filter(None, [manifest.get("parent")])),
        rows_not_kept=manifest.get("rows_not_kept", 0),
    )
    return GuardState(scorer, calibration, data)


def _users_classes(detector: Spec, described_encoders: Manifest) -> list[str]:
    kinds = [*_detector_parts(detector), *described_encoders.values()]
    return sorted({kind["class_path"] for kind in kinds if "." in kind["class_path"]})


def _trial_scores(scorer: Scorer) -> list[float | None]:
    return [each.ood_score for each in scorer.score(_TRIAL_TEXTS)]


def _gives_its_trial_scores(scorer: Scorer, calibration: Calibration, stored: list[float | None]) -> bool:
    """A user's code is not saved with the guard, and may have been edited since."""
    tolerance = 0.01 if scorer.placement.precision == "float32" else 0.2  # Rounding differs between processors.
    now, then = np.array(_trial_scores(scorer), float), np.array(stored, float)
    return np.allclose(now, then, rtol=tolerance, atol=tolerance * calibration.scores.std(), equal_nan=True)


def _plan(manifest: Manifest) -> Plan:
    detector, reader = manifest["detector"], manifest.get("reader")
    head_view, neighbour_view = (manifest[key] and View.parse(manifest[key]) for key in ("head_view", "neighbour_view"))
    if reader and reader["version"] > wording.VERSION:
        raise UserError("This guard reads texts in a way that only a later release knows. Upgrade lightning_ood.")
    return Plan(
        detector=detector["name"],
        spec=detector["spec"],
        part_names=detector["parts"],
        classes=manifest["classes"],
        head_view=head_view,
        neighbour_view=neighbour_view,
        kernel_views=list(map(View.parse, manifest.get("kernel_views", []))),
        reader=reader and Reader(reader["part_bytes"], frozenset(reader["boilerplate"]), reader["by_sentence"]),
        out_of_scope=manifest.get("out_of_scope", []),
    )


def _head(plan: Plan, weights: dict[str, Tensor]) -> LinearHead | KernelHead | None:
    if plan.kernel_views:
        return KernelHead(weights)
    if not plan.head_view:
        return None
    head = LinearHead.empty(*reversed(weights["weight"].shape))
    head.load_state_dict(weights)
    return head


def _from_format_1(manifest: Manifest, tensors: dict[str, Tensor]) -> tuple[Manifest, dict[str, Tensor]]:
    """Format 1 had only Hugging Face encoders, kept the linear head with its encoder, and kept no features."""
    home = manifest["sources"].get("ft")
    head = {f"head.{key}": values for key, values in _under(f"linear.{home}.", tensors).items()}
    described = {
        name: {"class_path": "HuggingFaceEncoder", "settings": {"max_length": length, "tokenizer": tokenizer}}
        for name, length in manifest["max_length"].items()
        for tokenizer in [manifest["tokenizers"][name]]
    }
    views = {
        "head_view": "ft.last_avg" if head else None,
        "neighbour_view": "pre.last_avg" if "texts" in tensors else None,
    }
    return {**manifest, "encoders": described, **views}, tensors | head


def _read_encoder(described: Manifest, folder: Path) -> Encoder:
    kind = find_class(described["class_path"], encoders, Encoder)
    _warn_if_changed(kind, described)
    return kind.load(folder, **described["settings"])


def _detector(manifest: Manifest, tensors: Mapping[str, Tensor]) -> tuple[DetectorSet, Calibration]:
    detector_set = DetectorSet({manifest["detector"]["name"]: manifest["detector"]["spec"]})
    for part in detector_set.parts:
        _warn_if_changed(type(detector_set.detector_of(part)), part)
    detector_set.detectors.load_state_dict(_under("detectors.", tensors))
    return detector_set, Calibration(tensors["calibration"].numpy(), manifest["guarantee"], manifest.get("alpha"))


def _detector_parts(spec: Spec) -> list[Spec]:
    return [part for fused in spec["fuse"] for part in _detector_parts(fused)] if "fuse" in spec else [spec]


def _warn_if_changed(kind: type, described: Manifest) -> None:
    now = as_recorded(describe_class(kind), described)
    if any(now.get(key) != described.get(key) for key in ("source", "code")):
        log.warning(
            "%s has changed since the guard was fitted. Recalibrate if it gives other scores.", described["class_path"]
        )


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
