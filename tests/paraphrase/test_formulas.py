"""GAPX's scores, λ and C."""

import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from lightning_ood.paraphrase.formulas import METHODS, calibrate, choose_c, needed_by, scores_of

UNFAMILIARITY = np.array([0, 0.89, 0.9, 0.91, 1])
VALUES = {"positive": np.full(5, 2.0), "negative": np.full(5, 5.0), "classifier": np.full(5, math.log(0.25 / 0.75))}


def test_scores_worked_by_hand():
    scores = scores_of(VALUES, UNFAMILIARITY, c=1.0)
    assert scores["idp"] == pytest.approx([3] * 5)
    assert scores["oodp"] == pytest.approx([-1] * 5)
    assert scores["gap"] == pytest.approx([3, -0.56, -0.6, -0.64, -1])
    assert scores["gapx"] == pytest.approx([-250, -250, -0.6, -0.64, -1])


@pytest.mark.parametrize("method", METHODS)
def test_a_model_runs_exactly_where_the_score_depends_on_it(method):
    before = scores_of(VALUES, UNFAMILIARITY, 1.0)[method]
    for role, needed in needed_by(method, UNFAMILIARITY).items():
        after = scores_of(VALUES | {role: VALUES[role] + 1}, UNFAMILIARITY, 1.0)[method]
        assert (after != before).tolist() == needed.tolist()


@pytest.mark.parametrize("seed", range(4))
def test_the_weibull_recovers_a_known_one(seed):
    true = stats.exponweib(2.0, 1.5, 1.0, 0.8)
    fitted = calibrate(true.rvs(1500, random_state=seed), 3, "given")
    points = true.ppf([0.05, 0.5, 0.9, 0.99])
    assert fitted.unfamiliarity(points) == pytest.approx([0.05, 0.5, 0.9, 0.99], abs=0.03)
    alpha, k, mu, sigma = fitted.weibull
    assert fitted.unfamiliarity(points) == pytest.approx((1 - np.exp(-(((points - mu) / sigma) ** k))) ** alpha)
    assert fitted.unfamiliarity(np.array([mu - 1, 1e300])).tolist() == [0, 1]


@pytest.mark.parametrize("cause", ["few values", "two modes", "an error"])
def test_a_failed_fit_falls_back_on_the_empirical_cdf(cause, monkeypatch, caplog):
    def fail(*args, **kwargs):
        raise stats.FitError

    losses = np.random.default_rng(0).normal(3, 0.1, 400)
    if cause == "an error":
        monkeypatch.setattr(stats.exponweib, "fit", fail)
    losses = {"few values": losses.round(), "two modes": losses + 9 * (np.arange(400) % 2)}.get(cause, losses)
    fitted, points = calibrate(losses, 3, "given"), np.array([0, 2.9, 3, 8, 99])
    assert fitted.weibull is None
    assert "empirical CDF" in caplog.text
    assert fitted.unfamiliarity(points) == pytest.approx(stats.ecdf(losses).cdf.evaluate(points))


@pytest.mark.parametrize("seed", range(10))
def test_c_has_the_best_macro_f1(seed):
    random = np.random.default_rng(seed)
    labels = np.r_[0, 1, random.random(40) < random.random()].astype(int)
    losses = (random.normal(3, 1, 42) - labels).round(1)
    best = max(f1_score(labels, losses < cut, average="macro") for cut in np.arange(-2, 8, 0.1) + 0.05)
    assert f1_score(labels, losses < choose_c(losses, labels.tolist()), average="macro") == pytest.approx(best)


def test_c_may_call_no_pair_a_paraphrase():
    assert choose_c(np.arange(10.0), [0] * 9 + [1]) < 0
