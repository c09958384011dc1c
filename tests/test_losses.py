import math
from math import exp, log

import pytest
import torch

from lightning_ood.losses import CrossEntropy, KNNContrastive, Margin, SupervisedContrastive
from lightning_ood.optim import RecAdam, Recall
from tests import tiny


def loss_of(loss, features, labels):
    """With equal logits for three classes, the cross-entropy is log 3."""
    features = torch.tensor(features, dtype=torch.float32, requires_grad=True)
    value = loss(torch.zeros(len(labels), 3), features, torch.tensor(labels))
    value.backward()
    return value.item() - log(3), features.grad


def test_cross_entropy():
    value = CrossEntropy()(torch.tensor([[0.8, 0.2], [0.5, 0.5]]).log(), torch.zeros(2, 1), torch.tensor([0, 1]))
    assert value.item() == pytest.approx(-(log(0.8) + log(0.5)) / 2)


def test_supervised_contrastive():
    # Cosines: 0.6 between the two partners, and 0 and 0.8 from them to the third row, which has no partner.
    first, second = log(exp(0.6 / 0.3) + 1) - 0.6 / 0.3, log(exp(0.6 / 0.3) + exp(0.8 / 0.3)) - 0.6 / 0.3
    value, _ = loss_of(SupervisedContrastive(), [[2, 0], [3, 4], [0, 7]], [0, 0, 1])
    assert value == pytest.approx(2 * (first + second + 0) / 3, abs=1e-6)


def test_margin():
    # D01 = 8 = ξ, D02 = 0.5, D12 = 4.5. The rows add 8 + 7.5, 8 + 3.5 and (7.5 + 3.5) / 2.
    value, gradient = loss_of(Margin(), [[0, 0], [4, 0], [1, 0]], [0, 0, 1])
    assert value == pytest.approx(2 * (15.5 + 11.5 + 5.5) / 3)
    # In all, 2/3 · (5·D01 − 1.5·D02 − 1.5·D12), of which 3·D01 comes through ξ.
    assert gradient[1, 0].item() == pytest.approx(2 / 3 * (5 * 4 - 1.5 * 3))


@pytest.mark.parametrize("loss", [SupervisedContrastive(), Margin()])
@pytest.mark.parametrize(("features", "labels"), [([[1, 2]], [0]), ([[1, 2], [3, 1], [0, 0]], [0, 1, 2])])
def test_without_a_pair_of_one_label_only_cross_entropy_is_left(loss, features, labels):
    value, gradient = loss_of(loss, features, labels)
    assert value == pytest.approx(0, abs=1e-6)
    assert not gradient.any()


def recadam(start, fused=False):
    encoder, head = (torch.nn.Parameter(torch.tensor([start], dtype=torch.float64)) for _ in range(2))
    groups = [{"params": [encoder], "recall": True}, {"params": [head]}]
    return encoder, head, RecAdam(groups, Recall(log(3), midpoint=1, strength=4), lr=0.1, eps=0, fused=fused)


def step(optimiser, *weights):
    def closure():
        optimiser.zero_grad()
        (2 * sum(weights)).backward()

    optimiser.step(closure)


# A constant gradient makes Adam's own step the rate, 0.1. The task's share is 1/2, then 3/4.
FIRST = 0.95 - 0.1 * 0.5 * 4 * (0.95 - 1)
SECOND = (FIRST - 0.075) - 0.1 * 0.25 * 4 * (FIRST - 0.075 - 1)


@pytest.mark.parametrize("fused", [False, True])
def test_recadam_steps(fused):
    encoder, head, optimiser = recadam(1.0, fused)
    step(optimiser, encoder, head)
    assert (encoder.item(), head.item()) == pytest.approx((FIRST, 0.9))
    step(optimiser, encoder, head)
    assert (encoder.item(), head.item()) == pytest.approx((SECOND, 0.8))


def test_recadam_recalls_the_pretrained_weights_after_a_resume(tmp_path):
    encoder, head, optimiser = recadam(1.0)
    step(optimiser, encoder, head)
    torch.save(optimiser.state_dict(), tmp_path / "state")
    encoder, head, resumed = recadam(encoder.item())
    resumed.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    step(resumed, encoder, head)
    assert encoder.item() == pytest.approx(SECOND)


def test_the_share_does_not_overflow():
    assert [Recall(steepness=50).share(step) for step in (1, 1000, 10**6)] == [0, 0.5, 1]


def test_the_knn_contrastive_loss_is_its_formula_in_loops():
    torch.manual_seed(0)
    loss, seen = KNNContrastive(weight=0.4, temperature=0.5, k=2, queue_size=9), []
    for _ in range(4):
        logits, features, labels = torch.randn(5, 4), torch.randn(5, 3, requires_grad=True), torch.randint(4, [5])
        terms = []
        for row, label in zip(features, labels, strict=True):
            powers = [
                ((torch.cosine_similarity(row, other, 0) / 0.5).exp().item(), own == label) for other, own in seen[:9]
            ]
            nearest, others = sorted(p for p, same in powers if same)[-2:], sum(p for p, same in powers if not same)
            terms.append(sum(-math.log(p / (p + others)) for p in nearest) / max(len(nearest), 1))
        expected = 0.6 * torch.nn.functional.cross_entropy(logits, labels).item() + 0.4 * sum(terms) / 5
        (found := loss(logits, features, labels)).backward()
        assert found.item() == pytest.approx(expected, abs=1e-5) and features.grad.isfinite().all()
        seen = [*zip(features, labels, strict=True), *seen]


def test_a_run_with_the_knn_contrastive_loss_keeps_its_queue(fit, tmp_path):
    assert fit(tmp_path, "--trainer.max_epochs=1", "--ood.track_size=0", overlays=["knncl"])["variant"] == "knncl"
    assert (tiny.weights(tmp_path)["loss.queue_labels"] >= 0).sum() == 100
