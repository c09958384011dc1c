"""What every detector promises."""

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from lightning_ood import detectors
from lightning_ood.detectors import (
    ADB,
    D2U,
    GEN,
    KNN,
    LOF,
    MSP,
    Energy,
    Entropy,
    Fusion,
    Mahalanobis,
    MahalanobisRatio,
    MaxLogit,
    MCDropout,
    MeanValue,
    RelativeMahalanobis,
    WhitenedKNN,
)
from lightning_ood.errors import UserError
from lightning_ood.tensors import finite_tensor

# Their scores are no distance, or need more than rows and labels. test_recent_methods.py has their contract.
TESTED_APART = {"FDBD", "FLatS", "KLMatching", "LikelihoodRatio", "NNGuide", "ReAct", "SCALE", "ViM"}
LABELS = np.arange(90) % 3


def clusters(random):
    """Peaks on the class's axis, against rows without one: as good for logits as for features."""
    train, inside = (6 * np.eye(8)[LABELS] + random.normal(0, 0.3, (90, 8)) for _ in range(2))
    return train, inside, random.normal(0, 0.3, (30, 8))


def passes(random):
    return [np.stack(rows, axis=1) for rows in zip(clusters(random), clusters(random), strict=True)]


def other_scores(random):
    return random.normal(0, 1, (90, 2)), random.normal(0, 1, (90, 2)), random.normal(12, 1, (30, 2))


CASES = {
    "msp": (MSP, {}, clusters),
    "scaling": (MSP, {"temperature": 1000}, clusters),
    "energy": (Energy, {}, clusters),
    "d2u": (D2U, {}, clusters),
    "max_logit": (MaxLogit, {}, clusters),
    "entropy": (Entropy, {}, clusters),
    "gen": (GEN, {}, clusters),
    "adb": (ADB, {}, clusters),
    "md": (Mahalanobis, {}, clusters),
    "md-unshrunk": (Mahalanobis, {"shrinkage": 0}, clusters),
    "md-unit": (Mahalanobis, {"unit_length": True}, clusters),
    "ratio": (MahalanobisRatio, {}, clusters),
    "rmd": (RelativeMahalanobis, {}, clusters),
    "wknn": (WhitenedKNN, {}, clusters),
    "wknn-unshrunk": (WhitenedKNN, {"shrinkage": 0}, clusters),
    "knn": (KNN, {}, clusters),
    "knn-kth": (KNN, {"distance": "kth"}, clusters),
    "lof": (LOF, {}, clusters),
    "mc": (MCDropout, {}, passes),
    "mc-probabilities": (MCDropout, {"average": "probabilities"}, passes),
    "ppl": (MeanValue, {}, other_scores),
    "fusion": (Fusion, {"weights": [1, 3]}, other_scores),
    "fusion-max": (Fusion, {"aggregate": "max", "normalise": "min_max"}, other_scores),
    "fusion-raw": (Fusion, {"normalise": "none"}, other_scores),
}


@pytest.fixture(params=CASES)
def case(request):
    cls, settings, data = CASES[request.param]
    return lambda: cls(**settings), *(rows.astype(np.float32) for rows in data(np.random.default_rng(0)))


def test_the_contract_covers_every_detector():
    assert {cls.__name__ for cls, _, _ in CASES.values()} | TESTED_APART == set(detectors.__all__) - {"Detector"}


@pytest.mark.parametrize("scale", [1, 1e-4, 1e4])
def test_unfamiliar_rows_score_higher_at_any_scale(case, scale):
    new, train, inside, outside = case
    detector = new()
    assert detector.fit(train * scale, LABELS) is detector
    low, high = detector.score(inside * scale), detector.score(outside * scale)
    assert (low.shape, low.dtype) == ((90,), torch.float64)
    assert torch.cat([low, high]).isfinite().all()
    if scale == 1e4 and isinstance(detector, MSP | MCDropout | Entropy | GEN):  # The true probabilities all round to 1.
        assert low.max() <= high.min()
    else:
        assert low.max() < high.min()


def test_a_score_does_not_depend_on_its_batch(case, monkeypatch):
    new, train, inside, _ = case
    detector = new().fit(train, LABELS)
    together = detector.score(inside)
    torch.testing.assert_close(torch.cat([detector.score(row[None]) for row in inside]), together)
    torch.testing.assert_close(detector.score(inside[::-1]).flip(0), together)
    assert detector.score(inside[:0]).shape == (0,)
    for module in (detectors.base, detectors.mahalanobis, detectors.neighbours):
        monkeypatch.setattr(module, "CHUNK_ROWS", 7)
    monkeypatch.setattr(detectors.search, "_BLOCK_ROWS", 7)
    monkeypatch.setattr(detectors.search, "_MEASURED_CELLS", 500)
    monkeypatch.setattr(detectors.mahalanobis, "_STRIP", 3)
    torch.testing.assert_close(new().fit(train, LABELS).score(inside), together)


def test_saved_state_loads_into_a_fresh_instance(case):
    new, train, inside, _ = case
    fitted, fresh = torch.nn.ModuleList([new().fit(train, LABELS)]), torch.nn.ModuleList([new()])
    fresh.load_state_dict(load(save(fitted.state_dict())))
    assert torch.equal(fresh[0].score(inside), fitted[0].score(inside))


def test_before_fitting_there_is_a_clear_error_unless_there_is_nothing_to_learn(case):
    new, train, inside, _ = case
    if isinstance(new(), Mahalanobis | RelativeMahalanobis | KNN | LOF | Fusion | ADB):
        with pytest.raises(UserError, match=r"not fitted. Call fit\(\)"):
            new().score(inside)
    else:
        assert torch.equal(new().score(inside), new().fit(train, LABELS).score(inside))


def test_duplicated_rows(case):
    new, train, inside, outside = case
    detector = new().fit(np.repeat(train, 3, axis=0), np.repeat(LABELS, 3))
    assert detector.score(inside).max() < detector.score(outside).min()
    one_row = new().fit(np.repeat(train[:1], 50, axis=0)).score(np.concatenate([train[:1], outside]))
    assert one_row.isfinite().all()
    if isinstance(detector, RelativeMahalanobis):  # One class is its own background.
        assert not one_row.any()
    else:
        assert one_row[0] < one_row[1:].min()


def test_a_class_with_one_sample(case):
    new, train, inside, outside = case
    detector = new().fit(train, ["lonely", *map(str, LABELS[1:])])
    assert detector.score(inside).max() < detector.score(outside).min()


def test_tensors_arrays_and_lists_agree_and_are_left_alone(case):
    new, train, inside, _ = case
    expected = new().fit(train, LABELS).score(inside)
    given = torch.tensor(train, requires_grad=True)
    torch.testing.assert_close(new().fit(given, torch.tensor(LABELS)).score(torch.tensor(inside)), expected)
    torch.testing.assert_close(
        new().fit(train.tolist(), list(LABELS)).score(inside.tolist()), expected, atol=1e-6, rtol=0
    )
    assert np.array_equal(given.detach(), train)


def test_bad_input_is_named(case):
    new, train, inside, _ = case
    with pytest.raises(UserError, match="as many labels"):
        new().fit(train, LABELS[1:])
    with pytest.raises(UserError, match="empty"):
        new().fit(train[:0])
    with pytest.raises(UserError, match="features a row"):
        new().fit(train).score(inside[..., :1])
    inside[4] = np.nan
    with pytest.raises(UserError, match="Row 4"):
        new().fit(train).score(inside)


def test_a_read_only_file_is_read_in_place(case, tmp_path):
    new, train, _, _ = case
    for dtype in (np.float32, np.float64):
        np.save(path := tmp_path / f"{dtype.__name__}.npy", train.astype(dtype))
        mapped = np.load(path, mmap_mode="r")
        assert finite_tensor(mapped, "features", train.ndim).data_ptr() == mapped.ctypes.data
        expected = new().fit(train.astype(dtype), LABELS).score(train)
        torch.testing.assert_close(new().fit(mapped, LABELS).score(mapped), expected)


def test_a_subclass_that_works_in_place_gets_copies():
    class Centred(KNN):
        def learn(self, features, labels):
            super().learn(features.sub_(1), labels)

        def compute(self, features):
            return super().compute(features.sub_(1))

    rows = torch.arange(12.0, dtype=torch.float64).view(4, 3)
    torch.testing.assert_close(Centred(2).fit(rows).score(rows), KNN(2).fit(rows - 1).score(rows - 1))
    assert rows.flatten().tolist() == list(range(12))
