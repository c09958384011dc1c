"""The kernel head: one model that both labels a text and says how unfamiliar it is."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from lightning_ood.progress import progress

MAX_LANDMARKS = 4096
"""Up to this many training rows, the fit is exact and rows can be left out of it. More are summed up by this many."""

OUT_OF_SCOPE = -1
"""The label of a row that shows what to reject."""

_RIDGE = 0.1
_NEAREST_WEIGHT = 0.5
_SAME_TEXT = 0.98, 0.99  # Between these similarities, a text comes to be taken for a training text.
_CHUNK_ROWS = 2048
# For each kind of view: its weight in the similarity, and the highest mean cosine that it may have between two texts.
_VIEWS = {"meaning": (0.45, 0.3), "structure": (0.3, 0.65), "spelling": (0.25, 1.0)}


class KernelHead(nn.Module):
    """Kernel ridge regression from a text's features to its class.

    The similarity s of two texts is a weighted mean of the cosines of their views, and the kernel is s². The regression
    has one output for each class, with the target 1 for a row's own class and 0 for the others. It has no bias, so
    all outputs fall to zero far from the training rows.

    A text's score is minus the sum of three signs that it is familiar: the output of its predicted class, its cosine to
    that class's mean, and half of its similarity to the nearest training row. Out-of-scope rows are no class, but have
    an output, a mean and a nearest row of their own. The output and the nearest row add to the score. Half the cosine
    to their mean is subtracted, since what they all share is often only the style of real users.

    Attributes:
        centre: What is subtracted from the views. Some encoders put all texts close together, and this spreads them.
        landmarks: The training rows that a text is compared with.
        in_scope: 1 for each landmark that has a class, and 0 for the others.
        coefficients: Of each landmark for each class and, in the last column, for being out of scope.
        class_means: Of length one, or zero for a class without rows. The last is that of the out-of-scope rows.
        temperature: Divides the outputs, to give logits whose softmax is calibrated.
        clearly_familiar: If a whole text scores no higher than this, its single sentences do not count.
    """

    centre: Tensor
    landmarks: Tensor
    in_scope: Tensor
    coefficients: Tensor
    class_means: Tensor
    temperature: Tensor
    clearly_familiar: Tensor

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name in KernelHead.__annotations__:
            self.register_buffer(name, tensors[name])

    @property
    def num_classes(self) -> int:
        return len(self.class_means) - 1

    def forward(self, views: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the logits and the score of each row."""
        rows = unit_rows(views, self.centre)
        similarities = rows @ self.landmarks.T
        return self.judge(similarities.square() @ self.coefficients, rows @ self.class_means.T, similarities)

    def judge(self, outputs: Tensor, to_means: Tensor, similarities: Tensor) -> tuple[Tensor, Tensor]:
        inside = similarities * self.in_scope
        outside = outputs[:, -1] - _NEAREST_WEIGHT * to_means[:, -1] + _nearness((similarities - inside).amax(1))
        outputs, to_means = outputs[:, :-1], to_means[:, :-1]
        # With few rows for each class, the class means help to choose the label.
        votes = outputs + min(1, self.num_classes / len(self.landmarks)) * to_means
        of_prediction = (outputs + to_means).gather(1, votes.argmax(1, keepdim=True))[:, 0]
        return votes / self.temperature, outside - of_prediction - _nearness(inside.amax(1))

    def calibrate(self, logits: Tensor, labels: Tensor) -> None:
        """Set the temperature at which held-out `logits` best predict their `labels`."""
        from scipy.optimize import minimize_scalar

        votes = logits * self.temperature
        smoothing = 1 / (len(labels) + 2)  # A few rows that are all right do not prove that the head is never wrong.

        def loss(log_temperature: float) -> float:
            return float(cross_entropy(votes / math.exp(log_temperature), labels, label_smoothing=smoothing))

        self.temperature.fill_(math.exp(minimize_scalar(loss, bounds=(-5, 2), options={"xatol": 1e-3}).x))


def stands_alone(score: Any, clearly_familiar: float) -> Any:
    """Return whether a whole text's score decides, without its sentences. Only out-of-scope rows lift it above 0."""
    return (score <= clearly_familiar) | (score > 0)


def _nearness(similarity: Tensor) -> Tensor:
    """It gains 1 more for the very same text, so that a training text is accepted or rejected as it was taught."""
    low, high = _SAME_TEXT
    return _NEAREST_WEIGHT * similarity + ((similarity - low) / (high - low)).clamp(0, 1)


def _weights_and_limits(count: int) -> list[tuple[float, float]]:
    """An encoder without a view of its middle layers gives that weight to its main view."""
    meaning, structure, spelling = _VIEWS.values()
    return [meaning, structure, spelling] if count == 3 else [(meaning[0] + structure[0], meaning[1]), spelling]


def unit_rows(views: Sequence[Tensor], centre: Tensor) -> Tensor:
    """Join the views into rows whose dot product is the similarity. The views are in the order of `_VIEWS`."""
    centres = centre.split([view.shape[1] for view in views])
    weights = [weight for weight, _ in _weights_and_limits(len(views))]
    parts = zip(views, centres, weights, strict=True)
    return torch.cat([math.sqrt(weight) * normalize(normalize(view) - own) for view, own, weight in parts], dim=1)


def _centre(views: Sequence[Tensor]) -> Tensor:
    """Return the least multiple of each view's mean direction whose removal brings the mean cosine to its limit."""
    centres = []
    for view, (_, limit) in zip(views, _weights_and_limits(len(views)), strict=True):
        mean = torch.stack([normalize(rows).sum(0) for rows in view.split(_CHUNK_ROWS)]).sum(0) / len(view)
        cosine = min(float(mean.square().sum()), 0.999)
        kept = math.sqrt(limit * (1 - cosine) / (cosine * (1 - limit))) if cosine > limit else 1
        centres.append((1 - kept) * mean)
    return torch.cat(centres)


class KernelFit:
    """Fits a `KernelHead`, and can say what the head would answer had it been fitted without a group of rows.

    Each class has the same total weight, so that a large class does not swallow a small one. Beyond `MAX_LANDMARKS`
    rows the regression is restricted to that many landmarks (Nyström's method), which takes linear time.

    Args:
        labels: The position of each row's class, below `classes`, or `OUT_OF_SCOPE`.
        groups: A number for each row. Rows with the same one are left out together.
        emphasis: The least weight of each row, where an average row has 1. The last rows that have one are landmarks.
    """

    def __init__(
        self, views: Sequence[Tensor], labels: Tensor, groups: Tensor, classes: int, emphasis: Tensor | None = None
    ) -> None:
        emphasis = torch.zeros(len(labels)) if emphasis is None else emphasis
        centre, chosen = _centre(views), representative_rows(labels, emphasis, MAX_LANDMARKS)
        labels = labels.where(labels != OUT_OF_SCOPE, classes)
        self._labels, self._groups, self._outputs = labels, groups, classes + 1
        weights = _balancing_weights(labels, classes).maximum(emphasis)
        landmarks = unit_rows([view[chosen] for view in views], centre)
        sums = torch.zeros(self._outputs, landmarks.shape[1])
        self.is_exact = len(labels) <= MAX_LANDMARKS
        if self.is_exact:
            sums.index_add_(0, labels, landmarks)
            self._similarities = _dot_products(landmarks)
            inverse = _inverse(self._similarities, _RIDGE / weights)
            coefficients = inverse.new_zeros(self._outputs, len(labels)).index_add_(0, labels, inverse).T
            self._prepare_leaving_out(inverse, coefficients)
        else:
            coefficients = self._through_landmarks(views, centre, landmarks, weights, sums)
        self._squared_sums = sums.square().sum(1)
        fitted = {"centre": centre, "landmarks": landmarks, "in_scope": (labels[chosen] < classes).float()}
        fitted |= {"coefficients": coefficients.float().contiguous(), "class_means": normalize(sums)}
        self.head = KernelHead(fitted | {"temperature": torch.ones(()), "clearly_familiar": torch.tensor(-math.inf)})

    def _through_landmarks(
        self, views: Sequence[Tensor], centre: Tensor, landmarks: Tensor, weights: Tensor, sums: Tensor
    ) -> Tensor:
        """Return the coefficients, from one pass over all rows. It also adds each row to its class in `sums`."""
        size = len(landmarks)
        identity = torch.eye(size, dtype=torch.float64)
        factor = torch.linalg.cholesky(_dot_products(landmarks).double().square_() + 1e-3 * identity)
        gram, targets, quick_factor = _RIDGE * identity, torch.zeros(self._outputs, size), factor.float()
        with progress("Fitting the head", "rows", len(weights)) as bar:
            for part in torch.arange(len(weights)).split(_CHUNK_ROWS):
                rows, labels = unit_rows([view[part] for view in views], centre), self._labels[part]
                # In these coordinates the problem is an ordinary ridge regression, and float32 is exact enough.
                features = torch.linalg.solve_triangular(quick_factor, (landmarks @ rows.T).square_(), upper=False)
                gram += _dot_products(features * weights[part].sqrt())
                targets.index_add_(0, labels, features.T * weights[part, None])
                sums.index_add_(0, labels, rows)
                bar.update(len(part))
        solver = torch.linalg.solve_triangular(
            factor.T, torch.cholesky_inverse(torch.linalg.cholesky(gram)), upper=True
        )
        return solver.float() @ targets.T

    def _prepare_leaving_out(self, inverse: Tensor, coefficients: Tensor) -> None:
        """With A the inverse and c the coefficients, leaving out the rows G takes A[:, G] A[G, G]⁻¹ c[G] from c."""
        labels, similarities = self._labels, self._similarities
        corrections = coefficients / inverse.diagonal()[:, None]
        to_leaving = similarities.diagonal().clone()
        numbers, sizes = self._groups.unique(return_counts=True)
        for number in numbers[sizes > 1]:
            rows = (self._groups == number).nonzero()[:, 0]
            block = rows[:, None], rows
            corrections[rows] = torch.linalg.solve(inverse[block], coefficients[rows])
            to_leaving[rows] = (similarities[block] * (labels[rows, None] == labels[rows])).sum(1)
        self._inverse, self._corrections = inverse, corrections.float()
        to_class = torch.zeros(self._outputs, len(labels)).index_add_(0, labels, similarities).gather(0, labels[None])
        # How much of the squared length of its class's sum goes when a row leaves along with its group.
        self._lost_squares = 2 * to_class[0] - to_leaving

    def left_out(self, rows: Tensor, groups: Tensor, rounded: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the logits and the score of each of `unit_rows`, as if no training row were in its group.

        Args:
            rounded: The rows' similarities to the landmarks, if they come from other arithmetic.
        """
        columns = [rows, groups] if rounded is None else [rows, groups, rounded]
        chunks = zip(*(each.split(256) for each in columns), strict=True)
        results = [self._left_out(*chunk) for chunk in chunks]
        logits, scores = zip(*results, strict=True)
        return torch.cat(logits), torch.cat(scores)

    def _left_out(self, rows: Tensor, groups: Tensor, rounded: Tensor | None = None) -> tuple[Tensor, Tensor]:
        head, leaving = self.head, torch.isin(self._groups, groups).nonzero()[:, 0]
        if not len(leaving):
            similarities = rows @ head.landmarks.T if rounded is None else rounded
            return head.judge(similarities.square() @ head.coefficients, rows @ head.class_means.T, similarities)
        assert self.is_exact, "Rows cannot be left out of a fit through landmarks."
        exact = self._similarities_of(rows)
        similarities = exact if rounded is None else rounded.clone()
        own = groups[:, None] == self._groups[leaving]
        kernel = similarities.square()
        outputs = kernel @ head.coefficients
        outputs -= (kernel @ self._inverse[leaving].float().T * own) @ self._corrections[leaving]
        lost = torch.zeros_like(outputs).index_add_(1, self._labels[leaving], own * self._lost_squares[leaving])
        for each in (exact, similarities):
            each[:, leaving] *= ~own
        to_sums = torch.zeros_like(outputs).index_add_(1, self._labels, exact)
        to_means = to_sums / (self._squared_sums - lost).clamp_min(1e-3).sqrt()
        return head.judge(outputs, to_means, similarities)

    def _similarities_of(self, rows: Tensor) -> Tensor:
        """Most rows that are left out are training rows, whose similarities can be looked up."""
        landmarks = self.head.landmarks
        first_values, order = landmarks[:, 0].sort()
        matches = order[torch.searchsorted(first_values, rows[:, 0].contiguous()).clamp_max(len(order) - 1)]
        similarities, others = self._similarities[matches], (landmarks[matches] != rows).any(1)
        similarities[others] = rows[others] @ landmarks.T
        return similarities


def _dot_products(rows: Tensor) -> Tensor:
    """Of each row with each. NumPy computes only half of this symmetric matrix, and torch all of it."""
    array = rows.numpy()
    return torch.from_numpy(array @ array.T)


def _inverse(similarities: Tensor, ridges: Tensor) -> Tensor:
    """Invert the kernel matrix with `ridges` on its diagonal, in float64. SciPy takes half of torch's time."""
    from scipy.linalg import lapack

    kernel = similarities.double().square_()
    kernel.diagonal().add_(ridges)
    factor, failed = lapack.dpotrf(kernel.numpy().T, overwrite_a=True)
    assert not failed, "With a ridge, the matrix is positive definite."
    triangle = torch.from_numpy(lapack.dpotri(factor, overwrite_c=True)[0].T)
    triangle.diagonal().div_(2)
    return triangle + triangle.T


def _balancing_weights(labels: Tensor, classes: int) -> Tensor:
    """An out-of-scope row weighs as much as an average row, unless such rows outnumber the others."""
    sizes = labels.bincount(minlength=classes + 1).float()
    inside, outside = sizes[:-1], sizes[-1:]
    return torch.cat([inside.sum() / inside.count_nonzero() / inside, (inside.sum() / outside).clamp_max(1)])[labels]


def representative_rows(labels: Tensor, emphasis: Tensor, count: int) -> Tensor:
    """Choose the last emphasised or out-of-scope rows, and then of each class by the square root of its size."""
    outside, labels = labels == OUT_OF_SCOPE, labels - OUT_OF_SCOPE
    order, sizes = labels.argsort(stable=True), labels.bincount()
    turn = torch.empty_like(labels)
    turn[order] = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels[order]]
    turn[((emphasis > 0) | outside).nonzero()[-count // 4 :, 0]] = -1
    return (turn / sizes[labels].sqrt()).argsort(stable=True)[:count].sort().values
