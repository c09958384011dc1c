"""Each detector against an independent answer."""

import weakref

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from scipy.stats import entropy, zscore
from sklearn.covariance import EmpiricalCovariance, ShrunkCovariance
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import normalize

from lightning_ood.detectors import (
    D2U,
    KNN,
    LOF,
    MSP,
    Energy,
    Fusion,
    Mahalanobis,
    MahalanobisRatio,
    MCDropout,
    RelativeMahalanobis,
    WhitenedKNN,
    search,
)
from lightning_ood.errors import UserError
from lightning_ood.metrics import auroc
from tests import formulas


@pytest.fixture(
    params=[(200, 12, 0, 1), (25, 64, 0, 1), (200, 12, 2000, 1), (200, 12, 0, 1e-4), (200, 12, 0, 1e4)], ids=str
)
def data(request):
    rows, width, offset, scale = request.param
    random = np.random.default_rng(rows)
    labels, mixing = random.choice([3, 7, 20], rows), random.normal(size=(width, width))
    train = random.normal(size=(rows, width)) @ mixing + labels[:, None]
    queries = random.normal(size=(40, width)) @ mixing + 7
    return (train * scale + offset).astype(np.float32), labels, (queries * scale + offset).astype(np.float32)


@pytest.mark.parametrize("shrinkage", [0.1, 0.7, 0])
def test_mahalanobis(data, shrinkage):
    train, labels, queries = data
    means = {label: train[labels == label].astype(float).mean(0) for label in set(labels)}
    residuals = train - np.array([means[label] for label in labels])
    estimator = ShrunkCovariance(shrinkage=shrinkage) if shrinkage else EmpiricalCovariance()
    estimator.set_params(assume_centered=True).fit(residuals)
    expected = np.min([estimator.mahalanobis(queries - mean) for mean in means.values()], axis=0)
    np.testing.assert_allclose(Mahalanobis(shrinkage).fit(train, labels).score(queries), expected, rtol=1e-6)


def test_mahalanobis_without_any_spread_is_squared_euclidean():
    detector = Mahalanobis().fit([[0.1, 0.1]] * 3 + [[9, 9]], [0, 0, 0, 1])
    assert detector.score([[3.1, 4.1]]).item() == pytest.approx(25)


@pytest.mark.parametrize(
    ("detector", "formula"),
    [
        (RelativeMahalanobis(unit_length=True), formulas.rmd),
        (MahalanobisRatio(), formulas.ratio),
        (WhitenedKNN(), formulas.wknn),
    ],
    ids=["rmd", "ratio", "wknn"],
)
def test_those_that_set_classes_against_the_whole(data, detector, formula):
    train, labels, queries = data
    np.testing.assert_allclose(detector.fit(train, labels).score(queries), formula(*data), rtol=1e-5, atol=1e-6)


def test_relative_mahalanobis_sees_a_close_class_through_noise():
    random, labels = np.random.default_rng(0), np.arange(3000) % 2
    train, inside, between = (random.normal(size=(3000, 400)) for _ in range(3))
    for rows in (train, inside):
        rows[:, 0] += 10 * labels - 5
    plain, relative = (each.fit(train, labels) for each in (Mahalanobis(), RelativeMahalanobis()))
    assert auroc(plain.score(inside), plain.score(between)) < 0.75
    assert auroc(relative.score(inside), relative.score(between)) > 0.95
    assert not RelativeMahalanobis().fit(train).score(inside).any()


def test_knn(data):
    train, _, queries = data
    unit, unit_queries = normalize(train.astype(float)), normalize(queries.astype(float))
    distances, _ = NearestNeighbors(n_neighbors=10, algorithm="kd_tree").fit(unit).kneighbors(unit_queries)
    np.testing.assert_allclose(KNN().fit(train).score(queries), distances.mean(1), rtol=1e-4)
    np.testing.assert_allclose(KNN(distance="kth").fit(train).score(queries), distances[:, -1], rtol=1e-4)


@pytest.mark.parametrize("copies", [1, 3])
def test_lof(data, copies):
    train, _, queries = data
    train = np.repeat(train, copies, axis=0)
    expected = -LocalOutlierFactor(novelty=True, algorithm="kd_tree").fit(train.astype(float)).score_samples(queries)
    np.testing.assert_allclose(LOF().fit(train).score(queries), expected, rtol=1e-6)


def test_neighbours_in_tight_clusters_far_apart():
    """Fine-tuning collapses each class, until float32 cannot rank the distances within it."""
    random = np.random.default_rng(0)
    train, queries = (
        (np.eye(32)[np.arange(rows) % 2] * 20 + random.normal(0, 1e-3, (rows, 32))).astype(np.float32)
        for rows in (600, 40)
    )
    expected = -LocalOutlierFactor(novelty=True, algorithm="kd_tree").fit(train.astype(float)).score_samples(queries)
    np.testing.assert_allclose(LOF().fit(train).score(queries), expected, rtol=1e-4)


@pytest.mark.parametrize("at_once", [60, 3])
@pytest.mark.parametrize("seed", range(30))
def test_the_search_is_exact_whatever_the_spread_scale_and_blocks(seed, at_once, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(search, "_BLOCK_ROWS", int(random.integers(5, 400)))
    centres = random.normal(size=(4, 24)) + random.choice([0, 1000])
    spreads = 10.0 ** random.uniform(-5, 0, (4, 1))
    scale, dtype = random.choice([1e-25, 1, 1e22]), random.choice([np.float32, np.float64])
    classes = random.integers(4, size=360)
    points = ((centres[classes] + spreads[classes] * random.normal(size=(360, 24))) * scale).astype(dtype)
    queries, bank, k = points[:60], points[50:], int(random.choice([1, 10, 307, 310]))
    stored = torch.from_numpy(bank)
    found = [search.nearest(part, stored, k) for part in torch.from_numpy(queries).split(at_once)]
    distances, rows = map(torch.cat, zip(*found, strict=True))
    expected = cdist(queries, bank)
    np.testing.assert_allclose(distances, np.sort(expected)[:, :k], rtol=1e-12)
    np.testing.assert_allclose(np.take_along_axis(expected, rows.numpy(), 1), distances, rtol=1e-12)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("offset", [0, 1e2, 1e4, 1e6])
def test_one_query_finds_its_neighbours_in_a_bank_far_from_the_origin(offset, autocast):
    points = (np.random.default_rng(0).normal(size=(2040, 256)) + offset).astype(np.float32)
    queries, bank = torch.from_numpy(points).split([40, 2000])
    with torch.autocast("cpu", enabled=autocast):
        distances = torch.cat([search.nearest(query, bank, 3)[0] for query in queries.split(1)])
    np.testing.assert_allclose(distances, np.sort(cdist(queries, bank))[:, :3], rtol=1e-12)


def test_a_detector_searches_its_new_rows_after_another_fit_or_a_load():
    first, second, queries = torch.randn(3, 200, 8, generator=torch.Generator().manual_seed(0))
    detector, other = LOF(), LOF().fit(first)
    for train in first, second:
        assert detector.fit(train).score(queries[:5]) == pytest.approx(LOF().fit(train).score(queries)[:5])
    detector.load_state_dict(other.state_dict())
    assert detector.score(queries[:5]) == pytest.approx(other.score(queries)[:5])


def test_the_search_keeps_no_bank_alive():
    bank = torch.randn(50, 4)
    search.nearest(bank[:1], bank, 1)
    kept = weakref.ref(bank)
    del bank
    assert kept() is None


@pytest.mark.parametrize("offset", [0, 2000])
def test_logit_detectors(offset):
    logits = (np.random.default_rng(0).normal(0, 4, (500, 5)) + offset).astype(np.float32)
    exact = logits.astype(float)
    np.testing.assert_allclose(MSP().score(logits), -softmax(exact, 1).max(1))
    np.testing.assert_allclose(MSP(1000).score(logits), -softmax(exact / 1000, 1).max(1), rtol=1e-12)
    np.testing.assert_allclose(Energy().score(logits), -logsumexp(exact, 1))
    np.testing.assert_allclose(D2U().score(logits), -entropy(np.full((500, 5), 0.2), softmax(exact, 1), axis=1))


def test_with_two_classes_msp_scaling_and_d2u_rank_alike():
    logits = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0)) * 3
    first, *others = (detector.score(logits).argsort() for detector in (MSP(), MSP(1000), D2U()))
    assert all(torch.equal(first, other) for other in others)


def test_mc_dropout_by_hand():
    logits = np.log([[[0.9, 0.1], [0.3, 0.7]]])
    assert MCDropout().score(logits).item() == pytest.approx(-0.8)
    assert MCDropout("probabilities").score(logits).item() == pytest.approx(-0.6)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (3 + 1) / 2),
        ({"aggregate": "max"}, 3),
        ({"weights": [3, 1]}, (3 * 3 + 1) / 4),
        ({"normalise": "min_max"}, (2 + 1) / 2),
        ({"normalise": "none"}, (4 + 300) / 2),
        ({"normalise": "none", "aggregate": "max"}, 300),
    ],
)
def test_fusion_by_hand(settings, expected):
    assert Fusion(**settings).fit([[0, 100], [2, 300]]).score([[4, 300]]).item() == pytest.approx(expected)


def test_fusion_is_the_mean_of_z_scores():
    scores = np.random.default_rng(0).normal([5, 2000], [1, 300], (50, 2))
    np.testing.assert_allclose(Fusion().fit(scores).score(scores), zscore(scores).mean(1))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Mahalanobis(1.5),
        lambda: KNN(0),
        lambda: KNN(distance="max"),
        lambda: LOF().fit([[1.0]]),
        lambda: MSP(0),
        lambda: Fusion("sum"),
        lambda: Fusion("max", weights=[1, 1]),
        lambda: Fusion(weights=[1]).fit([[1, 2]]),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(UserError):
        build()


def test_lof_counts_a_row_once_that_has_more_copies_than_neighbours():
    draw = np.random.default_rng(0)
    train = draw.normal(size=(60, 4))
    near = train[:1] + 0.01 * draw.normal(size=(5, 4))
    expected = -LocalOutlierFactor(novelty=True).fit(train).score_samples(near)
    np.testing.assert_allclose(LOF().fit([*train, *[train[0]] * 50]).score(near), expected, rtol=1e-6)
