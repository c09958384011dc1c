import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from lightning_ood import metrics
from lightning_ood.errors import UserError
from lightning_ood.metrics.functional import classification_metrics, oscr

CLASSES = {"auroc": "AUROC", "far95": "FAR95", "frr95": "FRR95", "aupr_in": "AUPRIn", "aupr_out": "AUPROut"}


def reference(inside, outside):
    scores, is_ood = np.r_[inside, outside], np.r_[np.zeros(len(inside)), np.ones(len(outside))]

    def false_rate_at_95(positive, values):
        false_rates, true_rates, _ = roc_curve(positive, values, drop_intermediate=False)
        return false_rates[np.argmax(true_rates >= 0.95 - 1e-12)]

    return {
        "auroc": roc_auc_score(is_ood, scores),
        "far95": false_rate_at_95(1 - is_ood, -scores),
        "frr95": false_rate_at_95(is_ood, scores),
        "aupr_in": average_precision_score(1 - is_ood, -scores),
        "aupr_out": average_precision_score(is_ood, scores),
    }


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("offset", [0, 2000, -2000])
@pytest.mark.parametrize("decimals", [0, 12], ids=["ties", "distinct"])
def test_functions_and_classes_match_scikit_learn(seed, offset, decimals):
    random = np.random.default_rng(seed)
    inside, outside = (random.normal(offset + shift, 1, random.integers(1, 120)).round(decimals) for shift in (0, 1))
    order = random.permutation(len(inside) + len(outside))
    for name, expected in reference(inside, outside).items():
        assert getattr(metrics, name)(inside, outside) == pytest.approx(expected, abs=1e-12)
        metric = getattr(metrics, CLASSES[name])()
        for rows in np.array_split(order, 3):
            metric.update(torch.tensor(np.r_[inside, outside][rows]), torch.tensor(rows >= len(inside)))
        assert float(metric.compute()) == pytest.approx(expected, abs=1e-12)


def test_scores_that_differ_only_in_float64_are_no_tie():
    assert metrics.auroc([2000.0], [2000.000001]) == 1
    metric = metrics.AUROC()
    assert metric([2000.0, 2000.000001], [0, 1]) == 1


def test_a_constant_score_is_useless():
    assert [function([3] * 40, [3] * 10) for function in (metrics.auroc, metrics.far95, metrics.frr95)] == [0.5, 1, 1]


@pytest.mark.parametrize(("count", "threshold"), [(1, 1), (19, 19), (20, 19), (21, 20), (60, 57), (100, 95)])
def test_the_threshold_is_a_rank_rounded_up(count, threshold):
    assert metrics.far95(range(1, count + 1), [threshold, threshold + 0.01]) == 0.5


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([], "no ID scores"),
        ([1, float("nan")], "Row 1"),
        ([float("inf")], "Row 0"),
        ([[1]], "shape"),
        (["a"], "numbers"),
    ],
)
def test_bad_scores_are_an_error(scores, message):
    with pytest.raises(UserError, match=message):
        metrics.auroc(scores, [1])


def test_a_batch_of_one_kind_counts_although_it_has_no_value_of_its_own():
    metric = metrics.AUROC()
    assert metric([1, 3], [0, 0]).isnan()
    assert metric([2], [1]).isnan()
    assert metric.compute() == 0.5
    with pytest.raises(UserError, match="0 or 1"):
        metric.update([1], [2])


def test_macro_f1_by_hand():
    found = classification_metrics(torch.tensor([0, 0, 1, 1]), torch.tensor([0, 0, 0, 1]))
    assert found == pytest.approx({"accuracy": 3 / 4, "macro_f1": (4 / 5 + 2 / 3) / 2})


@pytest.mark.parametrize("seed", range(3))
def test_oscr_counts_the_pairs_that_are_labelled_and_ranked_rightly(seed):
    draw = np.random.default_rng(seed)
    inside, outside, correct = draw.integers(9, size=50), draw.integers(3, 12, size=30), draw.random(50) < 0.7
    wins = (inside[:, None] < outside) + (inside[:, None] == outside) / 2
    assert oscr(inside, outside, correct) == pytest.approx((wins * correct[:, None]).mean())
    assert oscr(inside, outside, [False] * 50) == 0
    with pytest.raises(UserError, match="for each of the 50"):
        oscr(inside, outside, correct[1:])
