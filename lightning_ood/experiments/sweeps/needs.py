"""The data and the disk space that a run needs, from its settings alone."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel

from lightning_ood.catalogue.locate import Need
from lightning_ood.catalogue.registry import ALL_BENCHMARKS, PAIR_SETS, whole
from lightning_ood.encoders.pretrained import load_config
from lightning_ood.paraphrase.corpus import targets_for
from lightning_ood.tables import FORMATS

_BYTES_A_TEXT = 1000  # Its copies in `texts/` and `scores/`, and its scores.
_VIEWS = 4  # A run stores two pooled views of a text with the usual detectors, and about six with all.


def data_options(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    options: Mapping[str, Any] = settings["data"].get("init_args", settings["data"])
    return options


def missing_data(settings: Mapping[str, Any]) -> list[str]:
    """What is neither on disk nor can be downloaded."""
    data = data_options(settings)
    files = [data.get(split) for split in ("train", "validation", "calibration", "test")]
    files += [*(data.get("ood") or {}).values(), *_targets(data).values()]
    # Without a table's suffix, a source may be the name of a Hugging Face data set.
    paths = [Path(file).expanduser() for file in files if isinstance(file, str)]
    absent = [f"no file {path}" for path in paths if path.suffix[1:].lower() in FORMATS and not path.exists()]
    manual = [need.data_set.name for need in _needs(settings) if not need.locate()]
    return absent + [f"{name} needs a manual download (see `lightning datasets`)" for name in manual]


def check_models(settings: Mapping[str, Any]) -> None:
    sections = [settings.get("model", {}).get("init_args"), settings.get("generator"), settings.get("classifier")]
    for section in filter(None, sections):
        if section.get("backbone"):
            _size(section["backbone"])


def downloads(settings: Mapping[str, Any]) -> dict[str, float]:
    """The megabytes of each data file that is still to be fetched."""
    locations = [location for need in _needs(settings) if (location := need.locate())]
    return {file.download.url: file.download.megabytes for at in locations for file in at.missing if file.download}


def disk_bytes(settings: Mapping[str, Any]) -> tuple[float, float]:
    """Roughly, a finished run's checkpoints and all the rest."""
    if "generator" in settings:  # `paraphrase fit` keeps no optimiser state.
        weights = 3 * _size(settings["generator"]["backbone"])[0] + _size(settings["classifier"]["backbone"])[0]
        return weights, weights
    model = settings["model"].get("init_args", {})
    weights, width = _size(model["backbone"]) if model.get("backbone") else (0, 0)
    trains = settings["trainer"]["max_epochs"] != 0
    tunes = trains and not model.get("freeze_encoder") and not model.get("classifier")
    checkpoints = trains + tunes * (4 if model.get("recadam") else 3)  # Adam keeps two more numbers for each weight.
    guard = ("select_by" in model and settings["guard"]["detector"] is not None) * (1 + tunes)
    each = _BYTES_A_TEXT + ("ood" in settings) * 4 * width * _VIEWS
    return checkpoints * weights, guard * weights + each * sum(_sizes(settings))


def _targets(data: Mapping[str, Any]) -> dict[str, str | None]:
    return targets_for("" if data.get("train") else str(data.get("benchmark")), data.get("targets", []))


def _needs(settings: Mapping[str, Any]) -> list[Need]:
    data = data_options(settings)
    name = None if data.get("train") or not isinstance(data.get("benchmark"), str) else data["benchmark"]
    if "ood" in settings:
        return ALL_BENCHMARKS[name].needs if name in ALL_BENCHMARKS else []
    targets = [Need(PAIR_SETS[each], ["test"]) for each in _targets(data) if each in PAIR_SETS and each != name]
    return [whole(name), *targets] if name in PAIR_SETS else targets


def _sizes(settings: Mapping[str, Any]) -> Iterator[int]:
    """Of the catalogue's splits, after caps."""
    caps = data_options(settings).get("caps") or {}
    for number, need in enumerate(_needs(settings)):
        for split in need.splits:
            own = number == 0 and split in ("train", "validation", "test")
            cap = caps.get(split) if own else caps.get(need.data_set.name) or caps.get("ood") or caps.get("targets")
            size = need.data_set.sizes.get(split, 0)
            yield min(size, cap or size)


@cache
def _size(backbone: str) -> tuple[int, int]:
    """The bytes of a model's weights, and its width. Only its small `config.json` is fetched."""
    config = load_config(backbone)
    with torch.device("meta"):
        return 4 * sum(weights.numel() for weights in AutoModel.from_config(config).parameters()), config.hidden_size
