"""Measuring a guard on labelled texts, and comparing two guards."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_ood.corpus.examples import Example
from lightning_ood.errors import UserError
from lightning_ood.guard.building import GuardState
from lightning_ood.guard.checks import Finding, findings
from lightning_ood.guard.outcomes import Outcomes
from lightning_ood.guard.precision import curve_of
from lightning_ood.metrics.bootstrap import intervals
from lightning_ood.metrics.functional import auroc, far95, oscr

_MOST_MISTAKES = 1000

Rows = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """How a guard does on labelled texts that it was not trained on.

    Figures are fractions, and None where the texts cannot give one. Each table is a list of dicts, which
    `pandas.DataFrame` takes. In the tables, labels are strings, and None stands for out of scope or rejected.

    Attributes:
        accuracy: The share of texts that are accepted with their label, or are out of scope and rejected.
        precision: The share of accepted texts whose label is right. An accepted out-of-scope text is a wrong answer.
        coverage: The share of texts that are accepted.
        false_alarms: The share of in-scope texts that are rejected.
        auroc: How well the score tells in-scope from out-of-scope texts. It does not depend on alpha.
        far95: The share of out-of-scope texts that are accepted where 95% of the in-scope ones are.
        oscr: The chance that an in-scope text gets its label and also scores as more familiar than an out-of-scope one.
        intervals: The 95% interval of each of those figures, by its name.
        alpha: The threshold that was applied.
        texts: How many texts the figures are from.
        out_of_scope: How many of them are out of scope.
        unknown_labels: The labels that count as out of scope only because the guard does not know them, each with its
            number of texts.
        trained_on: How many further texts are counted apart, because the guard was trained or validated on them.
        trained_accuracy: The accuracy on those.
        by_class: For each `label`: its `texts`, the `recall` and the share `rejected` of those, how many `answers` give
            it, and their `precision`.
        confusions: The `count` of each pair of a `label` and an `answer` that occurs, largest first.
        mistakes: Up to 1,000, worst first: wrong answers from the most familiar text on, and then false alarms. Each
            has its `row` among the given ones, `text`, `label`, `prediction`, `confidence`, `p_value` and `accepted`.
        curve: The `coverage` and `precision` at each `alpha`.
        findings: Likely faults among the given rows that the guard was trained on.
    """

    accuracy: float | None = None
    precision: float | None = None
    coverage: float | None = None
    false_alarms: float | None = None
    auroc: float | None = None
    far95: float | None = None
    oscr: float | None = None
    intervals: dict[str, tuple[float, float]] = field(repr=False)
    alpha: float
    texts: int
    out_of_scope: int
    unknown_labels: dict[str, int] = field(default_factory=dict)
    trained_on: int
    trained_accuracy: float | None
    by_class: Rows = field(repr=False)
    confusions: Rows = field(repr=False)
    mistakes: Rows = field(repr=False)
    curve: Rows = field(repr=False)
    findings: list[Finding] = field(repr=False)


@dataclass(frozen=True)
class Comparison:
    """What a guard does differently from another, on the `texts` that neither was trained on.

    Attributes:
        mended: The texts that only this guard handles rightly, each with both answers.
        broken: Those that only the other one does.
        p_value: The chance of so uneven a split if the two were equally good (McNemar's exact test).
    """

    texts: int
    accuracy: float
    other_accuracy: float
    mended: Rows
    broken: Rows
    p_value: float


def assessment_of(state: GuardState, rows: Sequence[Example], outcomes: Outcomes, alpha: float) -> Assessment:
    rows = [row._replace(label=label) for row, label in zip(rows, outcomes.labels, strict=True)]
    fresh, trained = outcomes.take(~outcomes.known), outcomes.take(outcomes.known)
    accepted, handled = fresh.p_values > alpha, fresh.handled_rightly(alpha)
    shares = {
        "accuracy": handled,
        "precision": fresh.right[accepted],
        "coverage": accepted,
        "false_alarms": ~accepted[~fresh.outside],
    }
    figures = {name: _share(values) for name, values in shares.items()}
    bounds = {name: _wilson_interval(values) for name, values in shares.items() if len(values)}
    if fresh.outside.any() and not fresh.outside.all():
        inside, outside, right = fresh.scores[~fresh.outside], fresh.scores[fresh.outside], fresh.right[~fresh.outside]
        figures |= {
            "auroc": auroc(inside, outside),
            "far95": far95(inside, outside),
            "oscr": oscr(inside, outside, right),
        }
        bounds |= _resampled_intervals(inside, outside, right)
    pairs = Counter(zip(_truths(rows, fresh), _answers(rows, fresh, alpha), strict=True))
    curve = curve_of(fresh, state.calibration)
    return Assessment(
        **figures,
        intervals=bounds,
        alpha=float(alpha),
        texts=len(fresh.rows),
        out_of_scope=int(fresh.outside.sum()),
        unknown_labels=dict(Counter(map(str, fresh.labels[fresh.strange])).most_common()),
        trained_on=len(trained.rows),
        trained_accuracy=_share(trained.handled_rightly(alpha)),
        by_class=_by_class(pairs),
        confusions=[{"label": label, "answer": answer, "count": n} for (label, answer), n in pairs.most_common()],
        mistakes=_worst_mistakes(rows, fresh.take(~handled), alpha),
        curve=[
            {"alpha": float(level), "coverage": int(count) / len(fresh.rows), "precision": float(precision)}
            for level, count, precision in zip(curve.alphas, curve.accepted, curve.precision, strict=True)
            if count
        ],
        findings=findings(rows, state) if len(trained.rows) else [],
    )


def compare(rows: Sequence[Example], ours: Outcomes, alpha: float, other: Outcomes, other_alpha: float) -> Comparison:
    from scipy.stats import binomtest

    if not (unseen := ~ours.known & ~other.known).any():
        raise UserError("One guard or the other was trained on each of these texts. Compare them on other texts.")
    ours, other = ours.take(unseen), other.take(unseen)
    right, other_right = ours.handled_rightly(alpha), other.handled_rightly(other_alpha)

    def listed(chosen: NDArray[np.bool_]) -> Rows:
        answers = _answers(rows, ours.take(chosen), alpha), _answers(rows, other.take(chosen), other_alpha)
        return [
            {
                "row": row,
                "text": rows[row].text,
                "label": rows[row].class_name,
                "answer": answer,
                "other_answer": theirs,
            }
            for row, answer, theirs in zip(ours.rows[chosen].tolist(), *answers, strict=True)
        ]

    mended, broken = listed(right & ~other_right), listed(other_right & ~right)
    p_value = float(binomtest(len(mended), len(mended) + len(broken)).pvalue) if mended or broken else 1.0
    return Comparison(len(right), float(right.mean()), float(other_right.mean()), mended, broken, p_value)


def _share(values: NDArray[np.bool_]) -> float | None:
    return float(values.mean()) if len(values) else None


def _wilson_interval(values: NDArray[np.bool_]) -> tuple[float, float]:
    from scipy.stats import binomtest

    low, high = binomtest(int(values.sum()), len(values)).proportion_ci(method="wilson")
    return float(low), float(high)


def _resampled_intervals(
    inside: NDArray[np.float64], outside: NDArray[np.float64], right: NDArray[np.bool_]
) -> dict[str, tuple[float, float]]:
    """OSCR is the AUROC that results if each wrongly labelled text scores above all others."""
    sides = {"plain": inside, "oscr": np.where(right, inside, np.inf)}
    found = intervals(
        {name: torch.from_numpy(scores) for name, scores in sides.items()},
        dict.fromkeys(sides, torch.from_numpy(outside)),
    )
    return {"auroc": found["plain"]["auroc"], "far95": found["plain"]["far95"], "oscr": found["oscr"]["auroc"]}


def _truths(rows: Sequence[Example], outcomes: Outcomes) -> list[str | None]:
    return [
        None if outside else rows[row].class_name for row, outside in zip(outcomes.rows, outcomes.outside, strict=True)
    ]


def _answers(rows: Sequence[Example], outcomes: Outcomes, alpha: float) -> list[str | None]:
    """A guard that only detects has no label to give, so a text that it accepts keeps its own."""
    return [
        None if p_value <= alpha else rows[row].class_name if prediction is None else str(prediction)
        for row, prediction, p_value in zip(outcomes.rows, outcomes.predictions, outcomes.p_values, strict=True)
    ]


def _by_class(pairs: Counter[tuple[str | None, str | None]]) -> Rows:
    texts, answers = Counter[str | None](), Counter[str | None]()
    for (label, answer), count in pairs.items():
        texts[label] += count
        answers[answer] += count
    return [
        {
            "label": label,
            "texts": texts[label],
            "recall": pairs[label, label] / texts[label] if texts[label] else None,
            "rejected": pairs[label, None] / texts[label] if texts[label] else None,
            "answers": answers[label],
            "precision": pairs[label, label] / answers[label] if answers[label] else None,
        }
        for label in sorted(texts | answers, key=lambda label: (label is None, label))
    ]


def _worst_mistakes(rows: Sequence[Example], wrong: Outcomes, alpha: float) -> Rows:
    accepted = wrong.p_values > alpha
    order = np.lexsort((np.where(accepted, wrong.scores, -wrong.scores), ~accepted))[:_MOST_MISTAKES]
    return [
        {
            "row": int(wrong.rows[at]),
            "text": rows[wrong.rows[at]].text,
            "label": rows[wrong.rows[at]].class_name,
            "prediction": None if wrong.predictions[at] is None else str(wrong.predictions[at]),
            "confidence": wrong.confidence[at],
            "p_value": float(wrong.p_values[at]),
            "accepted": bool(accepted[at]),
        }
        for at in order
    ]
