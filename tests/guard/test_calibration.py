"""p-values, the interval and the drift test, against counting by hand, SciPy and simulation."""

import numpy as np
import pytest
from scipy import stats

from lightning_ood.errors import UserError
from lightning_ood.guard.calibration import Calibration, rows_needed


@pytest.mark.parametrize("seed", range(5))
def test_p_values_count_the_calibration_scores_that_are_at_least_as_high(seed):
    random = np.random.default_rng(seed)
    held, new = random.integers(0, 12, 30), random.integers(-2, 14, 50)  # With many ties.
    expected = [(1 + sum(held >= score)) / 31 for score in new]
    assert Calibration(held, "exact").p_values(new).tolist() == expected


@pytest.mark.parametrize(("size", "alpha", "rank"), [(19, 0.05, 1), (99, 0.07, 7), (99, 0.29, 29), (250, 0.05, 12)])
def test_the_rate_follows_the_beta_law_and_stays_under_alpha(size, alpha, rank):
    random = np.random.default_rng(0)
    grid = (np.arange(20_000) + 0.5) / 20_000  # Scores are uniform, so this gives a guard's long-run rate.
    rates = np.array([(Calibration(random.random(size), "exact").p_values(grid) <= alpha).mean() for _ in range(1000)])
    law = stats.beta(rank, size + 1 - rank)
    low, high = Calibration(range(size), "exact").interval(alpha)
    assert (low, high) == pytest.approx(law.interval(0.95))
    assert law.mean() <= alpha + 1e-12
    assert rates.mean() == pytest.approx(law.mean(), abs=4 * law.std() / 1000**0.5)
    assert ((low <= rates) & (rates <= high)).mean() == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize("alpha", [0.9, 0.5, 1 / 3, 0.1, 0.07, 0.05, 1 / 49, 0.01, 0.003])
def test_the_rows_that_a_refusal_asks_for_are_just_enough(alpha):
    rows = rows_needed(alpha)
    enough = Calibration(range(rows), "exact")
    enough.checked(alpha)
    assert enough.p_values([rows]) <= alpha
    if rows > 1:
        short = Calibration(range(rows - 1), "exact")
        with pytest.raises(UserError, match=f"needs at least {rows} calibration rows"):
            short.checked(alpha)
        assert 1 / rows <= float(f"{short.at_least(alpha):g}") < 1.11 / rows


@pytest.mark.parametrize("alpha", [0, 1, 5, -0.1, float("nan"), "0.05", [0.05]])
def test_alpha_is_a_share(alpha):
    with pytest.raises(UserError, match="between 0 and 1"):
        Calibration(range(100), "exact").checked(alpha)


@pytest.mark.parametrize("shift", [-1, 0, 0.3, 1])
def test_drift_is_the_one_sided_kolmogorov_smirnov_test(shift):
    random = np.random.default_rng(1)
    held, batch = random.normal(size=300).round(1), random.normal(shift, size=200).round(1)
    found = Calibration(held, "exact").drift([*batch[:70], None, *batch[70:]], 0.05, 0.05)
    expected = stats.ks_2samp(held, batch, alternative="greater", method="exact")
    assert found.effect_size == pytest.approx(expected.statistic, abs=1e-12)
    assert np.log(found.p_value) == pytest.approx(np.log(expected.pvalue), rel=0.06, abs=0.1)
    assert (found.alarm, found.scored, found.unscored) == (shift > 0, 200, 1)


@pytest.mark.parametrize(("size", "batch"), [(19, 5000), (100, 200), (2000, 10), (50, 1)])
def test_drift_keeps_its_level_whatever_the_sizes(size, batch):
    random = np.random.default_rng(2)
    alarms = [Calibration(random.random(size), "exact").drift(random.random(batch), 0.05, 0).alarm for _ in range(600)]
    assert np.mean(alarms) <= 0.05 + 2 * (0.05 * 0.95 / 600) ** 0.5


def test_a_huge_batch_does_not_alarm_on_a_trifle():
    calibration, batch = Calibration(np.linspace(0, 1, 50_000), "exact"), np.linspace(0, 1, 100_000) + 0.02
    found = calibration.drift(batch, 0.05, 0.05)
    assert found.p_value < 1e-9
    assert found.effect_size == pytest.approx(0.02, abs=1e-4)
    assert not found.alarm
    assert calibration.drift(batch, 0.05, 0.01).alarm
