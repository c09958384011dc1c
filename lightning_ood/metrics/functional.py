"""OOD metrics from raw scores, which are higher for more unfamiliar texts.

Each takes the scores of in-distribution (ID) texts, then those of OOD texts, and returns a fraction. They only
compare scores, in float64: squashing them first, as torchmetrics' `BinaryAUROC` does, turns large distances into ties.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from lightning_ood.errors import UserError
from lightning_ood.tensors import Array, finite_tensor


def _sorted(id_scores: Array, ood_scores: Array) -> tuple[Tensor, Tensor]:
    def check(scores: Array, what: str) -> Tensor:
        tensor = finite_tensor(scores, what, ndim=1)
        if not len(tensor):
            raise UserError(f"There are no {what}. A metric needs at least one ID and one OOD score.")
        return tensor.cpu().double().sort().values

    return check(id_scores, "ID scores"), check(ood_scores, "OOD scores")


def _mirrored(id_scores: Array, ood_scores: Array) -> tuple[Tensor, Tensor]:
    """The same question with the two sides swapped."""
    inside, outside = _sorted(id_scores, ood_scores)
    return -outside, -inside


def auroc(id_scores: Array, ood_scores: Array) -> float:
    """Return the area under the ROC curve: the chance that an OOD text scores above an in-distribution (ID) text.

    A tie counts one half. Higher is better, and chance is 0.5. Like the other metrics, it expects scores that are
    higher for more unfamiliar texts, and returns a fraction.

    >>> auroc([1, 2, 3, 4], [4, 5])
    0.9375
    """
    inside, outside = _sorted(id_scores, ood_scores)
    doubled_wins = torch.searchsorted(inside, outside) + torch.searchsorted(inside, outside, right=True)
    return int(doubled_wins.sum()) / (2 * len(inside) * len(outside))


def far95(id_scores: Array, ood_scores: Array) -> float:
    """Return the share of OOD texts that are accepted when 95% of ID texts are accepted. Lower is better.

    This is the measure of the GNOME paper (Chen et al., 2023). The threshold is the ⌈0.95n⌉-th smallest of the n ID
    scores. A score equal to the threshold is accepted, so a constant score gives 1.

    >>> far95(range(1, 21), [5, 19, 19.5, 30])
    0.5
    """
    inside, outside = _sorted(id_scores, ood_scores)
    rank = -(-95 * len(inside) // 100)
    return int((outside <= inside[rank - 1]).sum()) / len(outside)


def frr95(id_scores: Array, ood_scores: Array) -> float:
    """Return the share of ID texts that are rejected when 95% of OOD texts are rejected. Lower is better.

    OpenOOD calls this FPR95. A score equal to the threshold is rejected.
    """
    return far95(*_mirrored(id_scores, ood_scores))


def aupr_out(id_scores: Array, ood_scores: Array) -> float:
    """Return the area under the precision-recall curve, with OOD texts as the positive class. Higher is better.

    It is the average precision, without interpolation. Chance is about the share of OOD texts among all texts.
    """
    inside, outside = _sorted(id_scores, ood_scores)
    hits = (len(outside) - torch.searchsorted(outside, outside)).double()
    false_alarms = len(inside) - torch.searchsorted(inside, outside)
    return float((hits / (hits + false_alarms)).mean())


def aupr_in(id_scores: Array, ood_scores: Array) -> float:
    """Return the area under the precision-recall curve, with ID texts as the positive class. Higher is better.

    It is the average precision, without interpolation. Chance is about the share of ID texts among all texts. Give the
    same scores as to the other metrics, higher for more unfamiliar texts: it reverses them itself.
    """
    return aupr_out(*_mirrored(id_scores, ood_scores))


def oscr(id_scores: Array, ood_scores: Array, correct: Array) -> float:
    """Return the area under the open-set classification rate curve (Dhamija et al., 2018). Higher is better.

    It is the chance that an ID text is labelled correctly and also scores below an OOD text, so it needs both a good
    classifier and a good detector. A tie counts one half. With a perfect detector it equals the accuracy.

    Args:
        correct: For each ID text, whether its predicted label is the true one.

    >>> oscr([1, 2, 5, 4], [3, 6], correct=[True, False, True, True])
    0.5
    """
    _, outside = _sorted(id_scores, ood_scores)
    inside, right = finite_tensor(id_scores, "ID scores", 1).cpu(), finite_tensor(correct, "`correct`", 1).cpu()
    if len(right) != len(inside) or not ((right == 0) | (right == 1)).all():
        raise UserError(f"`correct` needs True or False for each of the {len(inside)} ID scores.")
    return auroc(inside[right.bool()], outside) * int(right.sum()) / len(right) if right.any() else 0.0


OOD_METRICS: dict[str, Callable[[Array, Array], float]] = {
    metric.__name__: metric for metric in (auroc, far95, frr95, aupr_in, aupr_out)
}


def classification_metrics(predictions: Tensor, labels: Tensor) -> dict[str, float]:
    """Accuracy, and F1 averaged over the classes that occur as a label or as a prediction."""
    from sklearn.metrics import accuracy_score, f1_score

    truth, predicted = labels.cpu().numpy(), predictions.cpu().numpy()
    return {
        "accuracy": float(accuracy_score(truth, predicted)),
        "macro_f1": float(f1_score(truth, predicted, average="macro")),
    }


def linear_cka(first: Tensor, second: Tensor) -> float | None:
    """Linear CKA (Kornblith et al., 2019), with the unbiased HSIC of Song et al. (2012).

    It is 1 for features that differ only by a rotation, a shift and a common scale, and about 0 for unrelated ones,
    to which the plain estimate gives 0.8 or more when texts are fewer than dimensions. It is None with fewer than four
    texts, or if one set is constant.
    """
    if len(first) < 4:
        return None
    x, y = (features.double() - features.double().mean(0) for features in (first, second))
    own = _hsic(x, x), _hsic(y, y)
    return min(_hsic(x, y) / (own[0] * own[1]) ** 0.5, 1.0) if min(own) > 0 else None


def _hsic(x: Tensor, y: Tensor) -> float:
    """Of centred features, times n (n − 3), and without the n × n Gram matrices."""
    n, a, b = len(x), x.square().sum(1), y.square().sum(1)
    return float(matrix_norm(y.T @ x) ** 2 - n / (n - 2) * (a @ b) + a.sum() * b.sum() / ((n - 1) * (n - 2)))
