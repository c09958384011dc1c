"""A predictor as safetensors and JSON. `docs/paraphrase.md` describes the format, which later releases must read."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from lightning_ood.paraphrase.calibration import Calibration
from lightning_ood.paraphrase.models import CrossEncoder, PretrainedPairModel
from lightning_ood.paraphrase.seq2seq import Conditional, Joint
from lightning_ood.runs import saved

KIND = "predictor"
_HEAD = "head.safetensors"
_CLASSES: dict[str, Any] = {
    "positive": Conditional,
    "negative": Conditional,
    "distribution": Joint,
    "classifier": CrossEncoder,
}

Models = Mapping[str, PretrainedPairModel]


def save(models: Models, calibration: Calibration, folder: Path) -> None:
    def fill(parts: Path) -> dict[str, Any]:
        for role, model in models.items():
            model.save_pretrained(parts / role)
        save_file(_head(models).state_dict(), parts / _HEAD)
        return {
            "calibration": asdict(calibration),
            "max_length": {role: model.max_length for role, model in models.items()},
            "tokenizers": {role: model.content["tokenizer"] for role, model in models.items()},
        }

    saved.write(folder, KIND, fill)


def read(folder: Path) -> tuple[Models, Calibration]:
    def build(manifest: dict[str, Any], parts: Path) -> tuple[Models, Calibration]:
        models = {}
        for role, kind in _CLASSES.items():
            path = (parts / role).resolve(strict=True)  # Anything but a folder would be looked for on the Hub.
            with torch.random.fork_rng(devices=[]):  # Loading draws weights for a new head.
                models[role] = kind(str(path), manifest["max_length"][role], use_safetensors=True)
            models[role].check_as_saved(path, manifest["tokenizers"][role], unused="pooler")
        _head(models).load_state_dict(load_file(parts / _HEAD))
        return models, Calibration(**manifest["calibration"])

    return saved.load(folder, KIND, build)


def _head(models: Models) -> torch.nn.Module:
    return models["classifier"].get_submodule("head")
