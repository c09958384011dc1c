"""Turns the splits' features into scores and metrics. Tracking, the end of `fit`, and `evaluate` all use it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_ood.corpus.splits import ID_SPLITS, Split
from lightning_ood.encoders.cache import write_features
from lightning_ood.metrics.functional import OOD_METRICS
from lightning_ood.runs.directory import Run
from lightning_ood.scoring.detector_set import DetectorSet, training_classes
from lightning_ood.scoring.supplies import Supplies
from lightning_ood.scoring.views import LOGITS, Features

Scores = dict[str, dict[str, Tensor]]  # split, detector
OODMetrics = dict[str, dict[str, dict[str, float]]]  # OOD set, detector, metric


def is_scored(split: str) -> bool:
    return split == "test" or split not in ID_SPLITS


def needs_predictions(name: str, split: Split) -> bool:
    return is_scored(name) or (name == "train" and not split.labels)


def score_splits(
    detector_set: DetectorSet,
    splits: Mapping[str, Split],
    features: Mapping[str, Features],
    device: torch.device,
    supplies: Supplies | None = None,
) -> Scores:
    """Fit the detectors on the training and validation splits alone, then score the test split and the OOD sets."""
    labels = training_classes(splits["train"].labels, features["train"])
    detector_set.fit(features["train"], labels, features["validation"], device, supplies)
    return {name: detector_set.score(features[name]) for name in splits if is_scored(name)}


def measure(scores: Scores) -> OODMetrics:
    """Return the metrics of each OOD set against the test split. The sets are never pooled."""
    return {
        name: {
            detector: {metric: function(scores["test"][detector], values) for metric, function in OOD_METRICS.items()}
            for detector, values in columns.items()
        }
        for name, columns in scores.items()
        if name != "test"
    }


def log_keys(prefix: str, nested: Mapping[str, Any]) -> dict[str, float]:
    """Flatten nested metrics to their log keys. A metric that does not exist is left out.

    >>> log_keys("ood", {"imdb": {"gnome": {"auroc": 0.9, "other": None}}})
    {'ood/imdb/gnome/auroc': 0.9}
    """
    flat: dict[str, float] = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            flat |= log_keys(f"{prefix}/{name}", value)
        elif value is not None:
            flat[f"{prefix}/{name}"] = value
    return flat


def score_table(
    split: Split, classes: list[str], probabilities: Tensor | None, scores: Mapping[str, Tensor]
) -> dict[str, Any]:
    """Return the columns of a split's file of per-text scores."""
    columns: dict[str, Any] = {"text": split.texts}
    if split.labels:
        columns["label"] = [classes[label] for label in split.labels]
    if probabilities is not None:
        confidence, predictions = probabilities.max(1)
        columns |= {"prediction": [classes[label] for label in predictions.tolist()], "confidence": confidence.numpy()}
    return columns | {name: values.numpy() for name, values in scores.items()}


def probabilities_of(features: Features) -> Tensor | None:
    return features[LOGITS].double().softmax(1) if LOGITS in features else None


def store_features(run: Run, split: str, features: Features) -> list[str]:
    """Write each view into the run, and return their names."""
    for view, values in features.items():
        write_features(run.features(split, view), values)
    return sorted(map(str, features))
