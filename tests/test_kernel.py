"""The kernel head, against scikit-learn and against fitting it again without the left-out rows."""

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import normalize
from sklearn.utils.class_weight import compute_sample_weight

from lightning_ood import kernel
from lightning_ood.kernel import KernelFit, unit_rows


def blobs(sizes, seed=0, noise=1.0):
    """Three views of rows around their classes' centres, and the labels."""
    draw, labels = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    centres = np.random.default_rng(9).normal(size=(3, len(sizes), 24))
    views = [torch.tensor(own[labels] + noise * draw.normal(size=(len(labels), 24))).float() for own in centres]
    return views, torch.tensor(labels)


def by_formula(train, labels, weights, new, classes):
    """The outputs, the cosines to the class means, and the scores."""
    train, new = (
        np.hstack([share**0.5 * normalize(view) for share, view in zip((0.45, 0.3, 0.25), views, strict=True)])
        for views in (train, new)
    )
    regression = KernelRidge(alpha=0.1, kernel="poly", degree=2, gamma=1, coef0=0)
    outputs = regression.fit(train, np.eye(classes)[labels], sample_weight=weights).predict(new)
    return outputs, new @ normalize(np.eye(classes)[labels].T @ train).T, (new @ train.T).max(1)


def judged(outputs, to_means, nearest, landmarks):
    votes = outputs + outputs.shape[1] / landmarks * to_means
    return votes, -(outputs + to_means)[np.arange(len(votes)), votes.argmax(1)] - nearest / 2


def test_it_is_a_class_weighted_kernel_ridge_regression():
    (views, labels), (new, _) = blobs([30, 5, 12, 9, 20, 3]), blobs([4] * 6, seed=1)
    logits, scores = KernelFit(views, labels, torch.arange(79), 6).head(new)
    votes, expected = judged(*by_formula(views, labels, compute_sample_weight("balanced", labels), new, 6), 79)
    np.testing.assert_allclose(logits, votes, atol=1e-4)
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_leaving_a_group_out_equals_fitting_without_it(seed):
    (views, labels), (new, _) = blobs([12, 5, 9, 8, 7, 1], seed), blobs([2] * 6, seed + 10)
    groups = torch.tensor(np.random.default_rng(seed).integers(25, size=42))
    fit, weights = KernelFit(views, labels, groups, 6), compute_sample_weight("balanced", labels)
    for group in [*groups.unique().tolist(), -1]:
        kept = groups != group
        votes, expected = judged(*by_formula([view[kept] for view in views], labels[kept], weights[kept], new, 6), 42)
        logits, scores = fit.left_out(unit_rows(new, fit.head.centre), torch.full([12], group))
        np.testing.assert_allclose(logits, votes, atol=1e-3)
        np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_many_rows_are_summed_up_by_landmarks_of_every_class(monkeypatch):
    (views, labels), (new, truth) = blobs([500, 400, 3, 90, 7], noise=2), blobs([100] * 5, seed=1, noise=2)
    exact = KernelFit(views, labels, torch.arange(1000), 5).head(new)
    monkeypatch.setattr(kernel, "MAX_LANDMARKS", 999)
    nearly = KernelFit(views, labels, torch.arange(1000), 5).head(new)
    np.testing.assert_allclose(nearly[0], exact[0], atol=0.03)
    monkeypatch.setattr(kernel, "MAX_LANDMARKS", 100)
    head = KernelFit(views, labels, torch.arange(1000), 5).head
    assert len(head.landmarks) == 100
    assert (head(new)[0].argmax(1) == truth).float().mean() > (exact[0].argmax(1) == truth).float().mean() - 0.05


def test_a_large_class_does_not_swallow_a_small_one():
    (views, labels), (new, truth) = blobs([600, 4, 4, 4], noise=1.2), blobs([100] * 4, seed=1, noise=1.2)
    predictions = KernelFit(views, labels, torch.arange(612), 4).head(new)[0].argmax(1)
    assert (predictions == truth)[truth > 0].float().mean() > 0.85


def test_confidence_is_calibrated_by_the_left_out_rows():
    (views, labels), (new, truth) = blobs([60] * 8, noise=3.5), blobs([400] * 8, seed=1, noise=3.5)
    fit = KernelFit(views, labels, rows := torch.arange(480), 8)
    fit.head.calibrate(fit.left_out(unit_rows(views, fit.head.centre), rows)[0], labels)
    confidence, predictions = fit.head(new)[0].softmax(1).max(1)
    for part in confidence.argsort().chunk(4):
        assert float(confidence[part].mean()) == pytest.approx(
            float((predictions == truth)[part].float().mean()), abs=0.06
        )


def test_an_encoder_that_puts_all_texts_close_together_is_spread_out():
    views, labels = blobs([50] * 8)
    head = KernelFit([views[0] + 10, *views[1:]], labels, torch.arange(400), 8).head
    meaning = normalize(head.landmarks[:, :24])
    assert (meaning @ meaning.T).mean() == pytest.approx(0.3, abs=0.05)


def test_out_of_scope_rows_have_an_output_that_adds_to_the_score():
    (views, labels), (new, _) = blobs([20, 10, 12, 6]), blobs([4] * 4, seed=1)
    inside = labels < 3
    weights = np.append(compute_sample_weight("balanced", labels[inside]), [1] * 6)
    fit = KernelFit(views, labels.where(inside, kernel.OUT_OF_SCOPE), torch.arange(48), 3)
    outputs, to_means, _ = by_formula(views, labels, weights, new, 4)
    nearest_outside = by_formula([view[~inside] for view in views], [0] * 6, None, new, 1)[2].clip(0)
    nearest = by_formula([view[inside] for view in views], labels[inside], weights[:42], new, 3)[2]
    votes, expected = judged(outputs[:, :3], to_means[:, :3], nearest, 48)
    logits, scores = fit.head(new)
    np.testing.assert_allclose(logits, votes, atol=1e-4)
    np.testing.assert_allclose(scores, expected + outputs[:, 3] + (nearest_outside - to_means[:, 3]) / 2, atol=1e-4)


def test_a_training_row_scores_one_lower_than_the_formula_says():
    views, labels = blobs([30, 5, 12, 9, 20, 3])
    _, expected = judged(*by_formula(views, labels, compute_sample_weight("balanced", labels), views, 6), 79)
    np.testing.assert_allclose(KernelFit(views, labels, torch.arange(79), 6).head(views)[1], expected - 1, atol=1e-3)


def test_a_training_row_that_is_left_out_is_scored_like_any_other_row():
    views, labels = blobs([12, 5, 9, 8, 7, 3])
    groups = torch.arange(44) // 2
    fit = KernelFit(views, labels, groups, 6)
    rows = unit_rows(views, fit.head.centre)
    for looked_up, computed in zip(fit.left_out(rows, groups), fit.left_out(rows + 1e-7, groups), strict=True):
        np.testing.assert_allclose(looked_up, computed, atol=1e-4)
