"""A predictor's files. Later releases must read the format in `docs/paraphrase.md`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from lightning_ood.encoders.pairs import Conditional, CrossEncoder, Joint, PretrainedPairModel
from lightning_ood.errors import UserError
from lightning_ood.paraphrase.deciding import Rule, Source
from lightning_ood.paraphrase.formulas import Calibration
from lightning_ood.runs import saved
from lightning_ood.runs.directory import Run

_HEAD = "head.safetensors"
_CLASSES: dict[str, Any] = {
    "positive": Conditional,
    "negative": Conditional,
    "distribution": Joint,
    "classifier": CrossEncoder,
}

Models = Mapping[str, PretrainedPairModel]


@dataclass(frozen=True)
class PredictorState:
    """Everything that a predictor holds.

    Attributes:
        source: None for a predictor in format 1 that lies outside its run.
        rule: What `calibrate` made for a target, if it was called.
    """

    models: Models
    calibration: Calibration
    source: Source | None
    rule: Rule | None = None


def save_predictor(state: PredictorState, folder: Path) -> None:
    def fill(parts: Path) -> dict[str, Any]:
        for role, model in state.models.items():
            model.save_pretrained(parts / role)
        save_file(_head(state.models).state_dict(), parts / _HEAD)
        return {
            "calibration": asdict(state.calibration),
            "rule": state.rule and asdict(state.rule),
            "max_length": {role: model.max_length for role, model in state.models.items()},
            "tokenizers": {role: model.content["tokenizer"] for role, model in state.models.items()},
            "source": state.source and state.source.stored(),
        }

    saved.write(folder, "predictor", fill)


def read_predictor(path: str | os.PathLike[str]) -> PredictorState:
    def build(manifest: dict[str, Any], parts: Path) -> PredictorState:
        models = {}
        for role, kind in _CLASSES.items():
            folder = (parts / role).resolve(strict=True)  # Anything but a folder would be looked for on the Hub.
            with torch.random.fork_rng(devices=[]):  # Loading draws weights for a new head.
                models[role] = kind(str(folder), manifest["max_length"][role], use_safetensors=True)
            models[role].check_as_saved(folder, manifest["tokenizers"][role], unused="pooler")
        _head(models).load_state_dict(load_file(parts / _HEAD))
        columns, rule = manifest.get("source") or _validation_beside(parts.parent, manifest), manifest.get("rule")
        return PredictorState(
            models, Calibration(**manifest["calibration"]), Source(columns) if columns else None, rule and Rule(**rule)
        )

    return saved.load(saved.find(path, "predictor"), "predictor", build)


def _validation_beside(folder: Path, manifest: Mapping[str, Any]) -> dict[str, Any] | None:
    """Format 1 kept no validation pairs, but the run that wrote the predictor has them."""
    run = Run(folder.resolve().parent)
    with suppress(UserError):  # The folder may be no run, or a damaged one. The predictor opens without it.
        if run.finished and run.read_results().get("calibration") == manifest["calibration"]:
            return run.read_scores("validation")
    return None


def _head(models: Models) -> torch.nn.Module:
    return models["classifier"].get_submodule("head")
