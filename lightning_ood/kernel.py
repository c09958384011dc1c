"""The kernel head: one model that both labels a text and says how unfamiliar it is."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot

from lightning_ood.progress import progress

MAX_LANDMARKS = 4096
"""Up to this many training rows, the fit is exact and rows can be left out of it. More are summed up by this many."""

_RIDGE = 0.1
_NEAREST_WEIGHT = 0.5
_CHUNK_ROWS = 2048
# For each kind of view: its weight in the similarity, and the highest mean cosine that it may have between two texts.
_VIEWS = {"meaning": (0.45, 0.3), "structure": (0.3, 0.65), "spelling": (0.25, 1.0)}


class KernelHead(nn.Module):
    """Kernel ridge regression from a text's features to its class.

    The similarity s of two texts is a weighted mean of the cosines of their views, and the kernel is s². The regression
    has one output for each class, with the target 1 for a row's own class and 0 for the others. It has no bias, so
    all outputs fall to zero far from the training rows.

    A text's score is minus the sum of three signs that it is familiar: the output of its predicted class, its cosine to
    that class's mean, and half of its similarity to the nearest training row.

    Attributes:
        centre: What is subtracted from the views. Some encoders put all texts close together, and this spreads them.
        landmarks: The training rows that a text is compared with.
        coefficients: Of each landmark for each class.
        class_means: Of length one, or zero for a class without rows.
        temperature: Divides the outputs, to give logits whose softmax is calibrated.
    """

    centre: Tensor
    landmarks: Tensor
    coefficients: Tensor
    class_means: Tensor
    temperature: Tensor

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name in ("centre", "landmarks", "coefficients", "class_means", "temperature"):
            self.register_buffer(name, tensors[name])

    @property
    def num_classes(self) -> int:
        return len(self.class_means)

    def forward(self, views: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the logits and the score of each row."""
        rows = unit_rows(views, self.centre)
        similarities = rows @ self.landmarks.T
        return self.judge(similarities.square() @ self.coefficients, rows @ self.class_means.T, similarities.amax(1))

    def judge(self, outputs: Tensor, to_means: Tensor, to_nearest: Tensor) -> tuple[Tensor, Tensor]:
        # With few rows for each class, the class means help to choose the label.
        votes = outputs + min(1, len(self.class_means) / len(self.landmarks)) * to_means
        of_prediction = (outputs + to_means).gather(1, votes.argmax(1, keepdim=True))[:, 0]
        return votes / self.temperature, -of_prediction - _NEAREST_WEIGHT * to_nearest

    def calibrate(self, logits: Tensor, labels: Tensor) -> None:
        """Set the temperature at which held-out `logits` best predict their `labels`."""
        from scipy.optimize import minimize_scalar

        votes = logits * self.temperature
        smoothing = 1 / (len(labels) + 2)  # A few rows that are all right do not prove that the head is never wrong.

        def loss(log_temperature: float) -> float:
            return float(cross_entropy(votes / math.exp(log_temperature), labels, label_smoothing=smoothing))

        self.temperature.fill_(math.exp(minimize_scalar(loss, bounds=(-5, 2), options={"xatol": 1e-3}).x))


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
        labels: The position of each row's class, below `classes`.
        groups: A number for each row. Rows with the same one are left out together.
    """

    def __init__(self, views: Sequence[Tensor], labels: Tensor, groups: Tensor, classes: int) -> None:
        self._labels, self._groups, self._classes = labels, groups, classes
        sizes = labels.bincount(minlength=classes).float()
        weights = (len(labels) / sizes.count_nonzero() / sizes)[labels]
        centre, chosen = _centre(views), _spread_over_classes(labels)[:MAX_LANDMARKS].sort().values
        landmarks = unit_rows([view[chosen] for view in views], centre)
        similarities = landmarks @ landmarks.T
        sums = torch.zeros(classes, landmarks.shape[1])
        self.is_exact = len(labels) <= MAX_LANDMARKS
        if self.is_exact:
            sums.index_add_(0, labels, landmarks)
            kernel = similarities.double().square_()
            kernel.diagonal().add_(_RIDGE / weights)
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
            coefficients = inverse.new_zeros(classes, len(labels)).index_add_(0, labels, inverse).T
            self._prepare_leaving_out(inverse, coefficients, similarities, (landmarks * sums[labels]).sum(1))
        else:
            coefficients = self._through_landmarks(views, centre, landmarks, weights, sums)
        self._squared_sums = sums.square().sum(1)
        fitted = {"centre": centre, "landmarks": landmarks, "coefficients": coefficients.float().contiguous()}
        self.head = KernelHead(fitted | {"class_means": normalize(sums), "temperature": torch.ones(())})

    def _through_landmarks(
        self, views: Sequence[Tensor], centre: Tensor, landmarks: Tensor, weights: Tensor, sums: Tensor
    ) -> Tensor:
        """Return the coefficients, from one pass over all rows. It also adds each row to its class in `sums`."""
        size = len(landmarks)
        identity = torch.eye(size, dtype=torch.float64)
        factor = torch.linalg.cholesky((landmarks @ landmarks.T).double().square_() + 1e-3 * identity)
        gram, targets, quick_factor = _RIDGE * identity, torch.zeros(self._classes, size), factor.float()
        with progress("Fitting the head", "rows", len(weights)) as bar:
            for part in torch.arange(len(weights)).split(_CHUNK_ROWS):
                rows, labels = unit_rows([view[part] for view in views], centre), self._labels[part]
                # In these coordinates the problem is an ordinary ridge regression, and float32 is exact enough.
                features = torch.linalg.solve_triangular(quick_factor, (landmarks @ rows.T).square_(), upper=False)
                weighted = features.T * weights[part, None]
                gram += features @ weighted
                targets.index_add_(0, labels, weighted)
                sums.index_add_(0, labels, rows)
                bar.update(len(part))
        solver = torch.linalg.solve_triangular(
            factor.T, torch.cholesky_inverse(torch.linalg.cholesky(gram)), upper=True
        )
        return solver.float() @ targets.T

    def _prepare_leaving_out(self, inverse: Tensor, coefficients: Tensor, similarities: Tensor, to_sum: Tensor) -> None:
        """With A the inverse and c the coefficients, leaving out the rows G takes A[:, G] A[G, G]⁻¹ c[G] from c."""
        corrections = coefficients / inverse.diagonal()[:, None]
        numbers, sizes = self._groups.unique(return_counts=True)
        for number in numbers[sizes > 1]:
            rows = (self._groups == number).nonzero()[:, 0]
            corrections[rows] = torch.linalg.solve(inverse[rows][:, rows], coefficients[rows])
        self._inverse, self._corrections = inverse.float(), corrections.float()
        together = (self._groups[:, None] == self._groups) & (self._labels[:, None] == self._labels)
        # How much of the squared length of its class's sum goes when a row leaves along with its group.
        self._lost_squares = 2 * to_sum - (similarities * together).sum(1)

    def left_out(self, rows: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the score of each of `unit_rows`, as if no training row were in its group."""
        results = [self._left_out(*chunk) for chunk in zip(rows.split(512), groups.split(512), strict=True)]
        logits, scores = zip(*results, strict=True)
        return torch.cat(logits), torch.cat(scores)

    def _left_out(self, rows: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        head, similarities = self.head, rows @ self.head.landmarks.T
        outputs = similarities.square() @ head.coefficients
        if not torch.isin(groups, self._groups).any():
            return head.judge(outputs, rows @ head.class_means.T, similarities.amax(1))
        assert self.is_exact, "Rows cannot be left out of a fit through landmarks."
        own, members = groups[:, None] == self._groups, one_hot(self._labels, self._classes).float()
        outputs -= (similarities.square() @ self._inverse * own) @ self._corrections
        lengths = (self._squared_sums - (own * self._lost_squares) @ members).clamp_min(1e-3).sqrt()
        others = similarities.masked_fill(own, 0)
        return head.judge(outputs, others @ members / lengths, others.amax(1))


def _spread_over_classes(labels: Tensor) -> Tensor:
    """Order the rows so that any first stretch has each class in proportion to the square root of its size."""
    order, sizes = labels.argsort(stable=True), labels.bincount()
    turn = torch.empty_like(labels)
    turn[order] = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels[order]]
    return (turn / sizes[labels].sqrt()).argsort(stable=True)
