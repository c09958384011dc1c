"""`Guard.assess` and `Guard.tune`, against scikit-learn and against simulated traffic whose precision is known."""

import re
from contextlib import suppress

import numpy as np
import pytest
from sklearn import metrics

from lightning_ood import Guard
from lightning_ood.encoders.ngrams import CharacterNgrams
from lightning_ood.errors import UserError
from lightning_ood.guard.calibration import Calibration
from lightning_ood.guard.outcomes import Outcomes
from lightning_ood.guard.precision import choose_threshold
from tests.tiny import LABELS, NEW_INTENTS, TEST, TEXTS, TRUTH

TRAFFIC, TRAFFIC_LABELS = TEST + NEW_INTENTS, TRUTH + ["fallback"] * len(NEW_INTENTS)


def test_the_figures_are_those_of_scikit_learn(quick_guard):
    found, verdicts = quick_guard.assess(TRAFFIC, TRAFFIC_LABELS, 0.1), quick_guard.predict(TRAFFIC, 0.1)
    truth, answers = np.array(TRAFFIC_LABELS), np.array([v.prediction if v.accepted else "fallback" for v in verdicts])
    scores, outside, accepted = np.array([v.ood_score for v in verdicts]), truth == "fallback", answers != "fallback"
    right = np.array([v.prediction for v in verdicts]) == truth
    assert (found.texts, found.out_of_scope, found.trained_on) == (350, 150, 0)
    expected = {
        "accuracy": metrics.accuracy_score(truth, answers),
        "precision": metrics.precision_score(truth, answers, labels=quick_guard.classes, average="micro"),
        "coverage": accepted.mean(),
        "false_alarms": 1 - accepted[~outside].mean(),
        "auroc": metrics.roc_auc_score(outside, scores),
        "far95": (scores[outside] <= np.sort(scores[~outside])[189]).mean(),
        "oscr": (right[~outside, None] & (scores[~outside, None] < scores[outside])).mean(),
    }
    for name, value in expected.items():
        low, high = found.intervals[name]
        assert getattr(found, name) == pytest.approx(value) and value - 0.25 < low < value < high < value + 0.25
    names = [*quick_guard.classes, "fallback"]
    precision, recall, _, sizes = metrics.precision_recall_fscore_support(truth, answers, labels=names)
    np.testing.assert_allclose(
        [[row[key] for row in found.by_class] for key in ("precision", "recall", "texts")], [precision, recall, sizes]
    )
    matrix = metrics.confusion_matrix(truth, answers, labels=names)
    for row in found.confusions:
        assert row["count"] == matrix[names.index(row["label"] or "fallback"), names.index(row["answer"] or "fallback")]
    assert {row["row"] for row in found.mistakes} == set(np.flatnonzero(truth != answers))
    assert found.mistakes[0]["row"] == np.where(accepted & ~right, scores, np.inf).argmin()
    assert {"alpha": 0.1, "coverage": found.coverage, "precision": found.precision} in found.curve


def test_rows_that_the_guard_was_trained_on_are_counted_apart(quick_guard):
    wrapped = [f"Hello! {text}" for text in TEXTS[:50]]
    mixed, plain = quick_guard.assess(wrapped + TEST, LABELS[:50] + TRUTH), quick_guard.assess(TEST, TRUTH)
    assert (mixed.trained_on, mixed.trained_accuracy, mixed.accuracy) == (50, 1, plain.accuracy)
    assert plain.auroc is None and quick_guard.assess(TEXTS, LABELS).accuracy is None
    assert quick_guard.update(TEST[:9], TRUTH[:9]).assess(TEST, TRUTH).trained_on == 9


def test_an_unknown_label_is_out_of_scope_and_is_pointed_out(quick_guard, caplog):
    labels = TRUTH + ["gift"] * 150
    assert quick_guard.assess(TRAFFIC, labels, out_of_scope_label="gift").out_of_scope == 150 and not caplog.text
    assert quick_guard.assess(TRAFFIC, labels).out_of_scope == 150 and "'gift' (150)" in caplog.text
    with pytest.raises(UserError, match="No other row has a label that the guard knows"):
        quick_guard.assess(TEST, [f"old_{label}" for label in TRUTH])


def test_a_guard_that_only_detects_is_right_when_it_accepts_a_text_in_scope():
    guard = Guard.fit(TEXTS[:200], backbone=CharacterNgrams())
    found = guard.assess(TRAFFIC, TRAFFIC_LABELS, out_of_scope_label="fallback")
    accepted = [each.accepted for each in guard.predict(TRAFFIC)]
    assert found.precision == sum(accepted[:200]) / sum(accepted) and found.oscr == found.auroc


def simulated(draw, rows):
    """An answer with the p-value p is wrong with the chance 0.6 (1 − p)², so the precision is 1 − 0.2 (1 − α)²."""
    p_values = draw.uniform(size=rows)
    right, none = draw.uniform(size=rows) > 0.6 * (1 - p_values) ** 2, np.zeros(rows, bool)
    return Outcomes(np.arange(rows), none, none, none, right, none, none, none, -p_values, p_values)


@pytest.mark.parametrize(("rows", "confidence"), [(300, 0.9), (3000, 0.9), (1000, 0.7)])
def test_a_tuned_threshold_reaches_its_goal_as_often_as_its_confidence_says(rows, confidence):
    draw, calibration, alphas = np.random.default_rng(0), Calibration(range(999), "exact"), []
    for _ in range(200):
        with suppress(UserError):
            alphas.append(choose_threshold(simulated(draw, rows), calibration, 0.9, confidence).alpha)
    best = 1 - 0.5**0.5
    assert len(alphas) > 150 and np.mean(np.array(alphas) < best) <= 1 - confidence
    assert np.median(alphas) < best + 5 / rows**0.5


def test_a_threshold_that_another_calibration_cannot_hold_is_refused():
    with pytest.raises(UserError, match="rejects all of these texts"):
        Calibration(range(100), "exact", 0.9).with_scores(range(50, 70), "exact")


def test_too_small_a_sample_says_how_many_rows_are_needed():
    calibration = Calibration(range(999), "exact")
    few = simulated(np.random.default_rng(0), 30)
    with pytest.raises(UserError, match=r"30 texts are too few .* is the plain estimate") as error:
        choose_threshold(few, calibration, 0.95, 0.9)
    needed = int(re.search(r"about (\d+) labelled", str(error.value))[1])
    assert choose_threshold(few.take(np.arange(30).repeat(needed // 30 + 1)), calibration, 0.95, 0.9).precision >= 0.95
    with pytest.raises(UserError, match="too few"):
        choose_threshold(few.take(np.arange(30).repeat(needed // 30 - 1)), calibration, 0.95, 0.9)
    with pytest.raises(UserError, match="No threshold reaches"):
        choose_threshold(few._replace(right=np.zeros(30, bool)), calibration, 0.95, None)


def test_the_threshold_becomes_the_guards_default_and_survives_recalibrating(quick_guard, tmp_path):
    plain = quick_guard.tune(TRAFFIC, TRAFFIC_LABELS, 0.6, confidence=None)
    curve = quick_guard.assess(TRAFFIC, TRAFFIC_LABELS).curve
    assert plain.alpha == min(point["alpha"] for point in curve if point["precision"] >= 0.6)
    quick_guard.tune(TRAFFIC, TRAFFIC_LABELS, 0.6).save(tmp_path)
    tuned = Guard.load(tmp_path)
    assert tuned.alpha > plain.alpha > quick_guard.alpha == 0.05 and tuned.parent == quick_guard.fingerprint
    assert tuned.predict(TRAFFIC) == quick_guard.predict(TRAFFIC, tuned.alpha)
    assert tuned.predict(TRAFFIC, 0.05) == quick_guard.predict(TRAFFIC)
    again = tuned.recalibrate(TEST[:80])
    assert [each.accepted for each in again.predict(TEST[:80])] == [each.accepted for each in tuned.predict(TEST[:80])]


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [((TEST, TRUTH), {"precision": 95}, "between 0 and 1"), ((TEXTS, LABELS), {}, "trained on all of these")],
)
def test_mistakes_in_tuning_are_refused(quick_guard, rows, more, message):
    with pytest.raises(UserError, match=message):
        quick_guard.tune(*rows, **more)
