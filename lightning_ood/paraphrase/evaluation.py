"""How well scores tell paraphrases."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_ood.errors import UserError
from lightning_ood.metrics.functional import auroc, classification_metrics
from lightning_ood.paraphrase.formulas import METHODS, Numbers


def pair_metrics(scores: Numbers, labels: Sequence[int]) -> dict[str, float]:
    """Accuracy and macro F1 of `scores > 0`, and AUROC if there are both classes."""
    if not np.isfinite(scores).all():
        raise UserError("The model's values are not numbers, so its training has diverged. Give a lower `lr`.")
    truth = np.array(labels, dtype=bool)
    metrics = classification_metrics(torch.from_numpy(scores > 0), torch.from_numpy(truth))
    return metrics | ({"auroc": auroc(scores[~truth], scores[truth])} if 0 < truth.sum() < len(truth) else {})


def methods_on(columns: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Each method's metrics, from a table with its scores and `label`."""
    return {method: pair_metrics(np.asarray(columns[method]), columns["label"]) for method in METHODS}
