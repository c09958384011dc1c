"""The figures of the open intent protocol, for each detector of a run."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_ood.catalogue.open_intent import OPEN
from lightning_ood.corpus.splits import Split
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.evaluation import Scores
from lightning_ood.scoring.views import LOGITS, Features

ALPHAS = (0.05, 0.1, 0.15, 0.2)  # The shares of known texts that the thresholds are meant to reject.

Figures = dict[str, dict[str, dict[str, float]]]  # detector, alpha, figure


def open_intent_figures(
    detector_set: DetectorSet, test: Split, features: Mapping[str, Features], scores: Scores
) -> Figures:
    """A text gets the classifier's label, or is open if its p-value among the validation texts is at most alpha."""
    logits = torch.cat([features[name][LOGITS] for name in ("test", OPEN)])
    open_class = logits.shape[1]
    labels = torch.full([len(logits)], open_class)
    labels[: len(test)] = torch.tensor(test.labels)
    figures: Figures = {}
    for name, familiar in detector_set.score(features["validation"]).items():
        below = torch.searchsorted(familiar.sort().values, torch.cat([scores["test"][name], scores[OPEN][name]]))
        p_values = (1 + len(familiar) - below).double() / (1 + len(familiar))
        figures[name] = {
            str(alpha): _figures(logits.argmax(1).masked_fill(p_values <= alpha, open_class), labels, open_class)
            for alpha in ALPHAS
        }
    return figures


def _figures(answers: Tensor, labels: Tensor, open_class: int) -> dict[str, float]:
    right, answered, present = (
        each.bincount(minlength=open_class + 1).double() for each in (labels[answers == labels], answers, labels)
    )
    f1 = 2 * right / (answered + present).clamp_min(1)
    return {"f1_open": float(f1[-1]), "f1_known": float(f1[:-1].mean()), "accuracy": float(right.sum() / len(labels))}
