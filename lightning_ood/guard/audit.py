"""How often a guard rejects held-out texts, overall and by group. An average can hide a group's high rate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_ood.corpus.splits import Corpus
from lightning_ood.files import digest
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.calibration import Calibration
from lightning_ood.guard.scorer import Scorer
from lightning_ood.metrics.functional import OOD_METRICS
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.specs import auto_named
from lightning_ood.scoring.views import Features, View

_LEVEL = 0.05


@dataclass(frozen=True)
class GuardColumns:
    """Gives the columns that a guard adds to a run's table of per-text scores.

    A guard with a detector reads the run's features. One with a kernel head has its own `scorer` read the texts.
    """

    detector_set: DetectorSet
    calibration: Calibration
    scorer: Scorer | None = None

    @classmethod
    def of(cls, guard: GuardState) -> "GuardColumns":
        return cls(
            guard.scorer.detector_set, guard.calibration, guard.scorer if guard.scorer.plan.kernel_views else None
        )

    def views(self) -> set[View]:
        """Return the run's views that `columns` needs."""
        return set() if self.scorer else self.detector_set.views("test")

    def columns(self, texts: Sequence[str], features: Features) -> dict[str, Any]:
        if not self.scorer:
            [scores] = self.detector_set.score(features).values()
            return {"ood_score": scores.numpy(), "p_value": self.calibration.p_values(scores.numpy())}
        verdicts = list(self.scorer.score(texts))
        # A text that cannot be scored is rejected. No kernel head gives a score as high as 10.
        found = np.array([10 if each.ood_score is None else each.ood_score for each in verdicts], float)
        return {
            "prediction": ["" if each.prediction is None else str(each.prediction) for each in verdicts],
            "confidence": np.array([each.confidence or 0 for each in verdicts], float),
            "ood_score": found,
            "p_value": self.calibration.p_values(found),
        }


def metrics_by_set(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, float]]:
    """Return the guard's metrics on each OOD set that it scored, from the tables of per-text scores."""
    scores = {name: table["ood_score"] for name, table in tables.items() if "ood_score" in table}
    if (test := scores.pop("test", None)) is None:
        return {}
    return {name: {key: metric(test, ood) for key, metric in OOD_METRICS.items()} for name, ood in scores.items()}


def audit(guard: GuardState, corpus: Corpus, columns: Mapping[str, Mapping[str, Any]], alpha: float) -> dict[str, Any]:
    """Return the report on the test split and the OOD sets, from their tables of per-text scores.

    An `alpha` that the calibration split is too small for is raised to the least that it allows.
    """
    scorer, calibration, _ = guard
    alpha = calibration.at_least(alpha)
    p_values = {name: found["p_value"] for name, found in columns.items()}
    test, accuracy, by = corpus.test, None, {}
    if "test" in columns:
        rejected = p_values["test"] <= alpha
        groupings: dict[str, Sequence[str]] = {}
        if test.labels:
            groupings["class"] = [corpus.classes[label] for label in test.labels]
            if "prediction" in columns["test"] and not rejected.all():
                accuracy = float((np.array(columns["test"]["prediction"]) == groupings["class"])[~rejected].mean())
        groupings["length"] = _length_bands(test.texts)
        if test.tags:
            groupings["column"] = test.tags
        by = {name: _rates(keys, rejected, calibration, alpha) for name, keys in groupings.items()}
    return {
        "detector": scorer.plan.detector,
        "stands_for": auto_named(scorer.plan.spec) if scorer.plan.detector == "auto" else None,
        "settings": digest(scorer.plan.spec),
        "guarantee": calibration.guarantee,
        "calibration_size": len(calibration),
        "alpha": alpha,
        "interval": list(calibration.interval(alpha)),
        "rejected": {name: float((values <= alpha).mean()) for name, values in p_values.items()},
        "accepted_accuracy": accuracy,
        "column": corpus.origin.tag_column,
        "by": by,
        "ood": metrics_by_set(columns),
    }


def _length_bands(texts: Sequence[str]) -> list[str]:
    """Name each text's quartile by length. It counts characters, since not every script separates words.

    >>> _length_bands(["a", "bb", "ccc", "dddd", "eeeee", "ffffff", "g" * 7, "h" * 80])[::2]
    ['1-2 characters', '3-4 characters', '5-6 characters', '7-80 characters']
    """
    lengths = np.array([len(text) for text in texts])
    bands = np.searchsorted(np.quantile(lengths, [0.25, 0.5, 0.75]), lengths)
    names = {band: f"{lengths[bands == band].min()}-{lengths[bands == band].max()} characters" for band in set(bands)}
    return [names[band] for band in bands]


def _rates(
    keys: Sequence[str], rejected: NDArray[np.bool_], calibration: Calibration, alpha: float
) -> dict[str, dict[str, Any]]:
    """Return each group's rejection rate, highest first.

    `high` marks a rate that chance does not explain, after correcting for the number of groups.
    """
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    groups = [numbers[key] for key in keys]
    sizes, counts = np.bincount(groups), np.bincount(groups, weights=rejected)
    high = calibration.chance_of(counts, sizes, alpha) <= _LEVEL / len(numbers)
    rates = {
        key: {"texts": int(sizes[row]), "rejected": float(counts[row] / sizes[row]), "high": bool(high[row])}
        for key, row in numbers.items()
    }
    return dict(sorted(rates.items(), key=lambda item: (not item[1]["high"], -item[1]["rejected"], item[0])))
