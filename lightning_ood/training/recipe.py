"""A run's recipe, which is every setting that affects its results, and its departures from the paper's recipe."""

import json
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import Trainer, callbacks

from lightning_ood.data import BenchmarkData
from lightning_ood.data.base import BaseData
from lightning_ood.errors import UserError
from lightning_ood.identity import code_digest, describe
from lightning_ood.modules.base import BaseModule
from lightning_ood.runs.claims import differences
from lightning_ood.runs.directory import Run

# The Trainer's settings that affect a result, with the paper's values. The module gives that of `max_epochs`.
RESULT_SETTINGS: dict[str, tuple[Any, ...]] = {
    "max_epochs": (),
    "max_steps": (-1,),
    "min_epochs": (None,),
    "min_steps": (None,),
    "precision": ("32-true",),
    "gradient_clip_val": (1.0,),
    "gradient_clip_algorithm": (None, "norm"),
    "accumulate_grad_batches": (1,),
    "limit_train_batches": (1.0,),
    "limit_val_batches": (1.0,),
    "overfit_batches": (0,),
    "check_val_every_n_epoch": (1,),
    "val_check_interval": (1.0,),
}
_MONITORING_CALLBACKS = (
    callbacks.Checkpoint,
    callbacks.DeviceStatsMonitor,
    callbacks.LearningRateMonitor,
    callbacks.ModelSummary,
    callbacks.ProgressBar,
    callbacks.ThroughputMonitor,
)


def _result_settings(trainer: Trainer) -> dict[str, Any]:
    settings = {name: getattr(trainer, name) for name in RESULT_SETTINGS}
    for name in ("limit_train_batches", "limit_val_batches", "val_check_interval"):
        if isinstance(settings[name], int):  # 1 batch, where 1.0 would be all of them
            settings[name] = f"{settings[name]} batch(es)"
    influential = [
        describe(callback)
        for callback in trainer.callbacks  # type: ignore[attr-defined]
        if not isinstance(callback, _MONITORING_CALLBACKS)
        and not type(callback).__module__.startswith("lightning_ood.")
    ]
    return settings | {"callbacks": influential}


def recipe_of(trainer: Trainer, data: BaseData, **parts: Any) -> dict[str, Any]:
    """Return every setting that affects the measured figures. The seed, paths, devices, logging and guard stay out.

    Stored runs are compared by its hash, so a setting that a later release adds must stay out while it has its default.
    """
    recipe = {**parts, "data": data.recipe() | code_digest(type(data)), "trainer": _result_settings(trainer)}
    return dict(json.loads(json.dumps(recipe, default=str)))


def departures_of(recipe: dict[str, Any], module: BaseModule, data: BaseData) -> list[str]:
    """List the data's own departures and, on one of the paper's benchmarks, each setting that is not the paper's."""
    departures = list(data.corpus.departures)
    if not data.published:
        return departures
    used = recipe["model"] | recipe["trainer"] | {"batch_size": data.batch_size, "backbone": module.backbone}
    published = RESULT_SETTINGS | module.published
    if epochs := data.default_epochs():
        published["max_epochs"] = (epochs,)
    if "select_by" in used and isinstance(data, BenchmarkData):
        published["select_by"] = (data.benchmark.metric,)
    if used["max_epochs"] == 0:
        departures.append("nothing was trained (max_epochs=0)" if module.fine_tunes else "nothing was fine-tuned")
        published = {name: published[name] for name in ("backbone", "max_length", "precision") if name in published}
    for name, values in published.items():
        compared = used[name].rpartition("/")[2] if name == "backbone" else used.get(name)
        if compared not in values:
            usual = next((value for value in values if value is not None), None)
            plain = usual not in (None, -1) and not isinstance(usual, dict)
            departures.append(f"{name} is {used[name]}" + (f" (the paper: {usual})" if plain else ""))
    return departures + [
        f"trained with the callback {each['class_path']}" for each in used["callbacks"] if used["max_epochs"]
    ]


def check_same_training(source: Run, recipe: Mapping[str, Any], seed: int | None) -> None:
    """Refuse to reuse the weights of `source` unless only its detectors, test split and OOD sets differ."""
    if not source.read_results().get("steps", {}).get("done") or not source.checkpoint("best").is_file():
        raise UserError(f"{source.path} has no fine-tuned weights to take. Leave --weights_from out.")
    if changes := differences(_training_part(source.read_recipe()), _training_part({**recipe, "seed": seed})):
        raise UserError(f"{source.path} was trained otherwise: {'; '.join(changes)}. Leave --weights_from out.")


def _training_part(recipe: Mapping[str, Any]) -> dict[str, Any]:
    data = {key: value for key, value in recipe["data"].items() if key not in ("benchmark", "splits")}
    data |= {name: recipe["data"]["splits"][name] for name in ("train", "validation")}
    return {key: recipe[key] for key in ("seed", "model", "trainer")} | {"data": data}
