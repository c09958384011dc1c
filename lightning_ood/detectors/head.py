"""Detectors that read a classifier's last linear layer, and the features z that enter it. The logits are f = Wz + b."""

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from lightning_ood.detectors.base import Detector, Head
from lightning_ood.detectors.neighbours import checked_k
from lightning_ood.errors import UserError

_QUERIES = 256  # Compared with all training rows at once.


def _checked_share(name: str, share: float) -> float:
    if not 0 < share < 1:
        raise UserError(f"The {name} must lie between 0 and 1, such as 0.9, not {share}.")
    return share


class _WithHead(Detector):
    needs = ("head",)
    usual_view = "ft.penultimate"
    weight: Tensor
    bias: Tensor

    def learn(self, features: Tensor, labels: Tensor, head: Head) -> None:  # type: ignore[override]
        self.register_buffer("weight", head.weight)
        self.register_buffer("bias", head.bias)
        self._learn_from(features)

    def _learn_from(self, features: Tensor) -> None:
        """Learn what the detector needs beside the head."""

    def _logits(self, features: Tensor) -> Tensor:
        return linear(features, self.weight, self.bias)


class ViM(_WithHead):
    """Virtual-logit matching (Wang et al., 2022). Higher is more unfamiliar. `fit` needs the `head`.

    Rows are moved to the origin o = −W⁺b. The residual r(z) is the length of z − o outside the principal subspace of
    the moved training rows. The score is α·r(z) − logsumexp(f), where α is the training rows' mean largest logit
    divided by their mean residual.

    Args:
        dimensions: Those of the principal subspace. By default they are two thirds of the features, as the paper takes
            512 of 768, and at most half as many as there are training rows.
    """

    origin: Tensor
    outside: Tensor
    alpha: Tensor

    def __init__(self, dimensions: int | None = None) -> None:
        super().__init__()
        if dimensions is not None and (not isinstance(dimensions, int) or dimensions < 1):
            raise UserError(f"ViM's dimensions must be a whole number of at least 1, not {dimensions!r}.")
        self.dimensions = dimensions

    def _learn_from(self, features: Tensor) -> None:
        rows, width = features.shape
        dimensions = self.dimensions or min(2 * width // 3, rows // 2)
        if dimensions >= min(rows, width):
            raise UserError(f"ViM's {dimensions} dimensions leave no residual of {rows} rows of {width}. Give fewer.")
        self.register_buffer("origin", -torch.linalg.pinv(self.weight) @ self.bias)
        moved = features - self.origin
        self.register_buffer("outside", torch.linalg.eigh(moved.T @ moved)[1][:, : width - dimensions].contiguous())
        residual = (moved @ self.outside).norm(dim=1).mean().clamp_min(1e-12)
        self.register_buffer("alpha", self._logits(features).amax(1).mean() / residual)

    def compute(self, features: Tensor) -> Tensor:
        return self.alpha * ((features - self.origin) @ self.outside).norm(dim=1) - self._logits(features).logsumexp(1)


class ReAct(_WithHead):
    """The energy after large features are cut (Sun et al., 2021). Higher is more unfamiliar. `fit` needs the `head`.

    The score is −logsumexp(W·min(z, c) + b).

    Args:
        percentile: c is this quantile of all features of all training rows.
    """

    ceiling: Tensor

    def __init__(self, percentile: float = 0.9) -> None:
        super().__init__()
        self.percentile = _checked_share("percentile", percentile)

    def _learn_from(self, features: Tensor) -> None:
        place, values = self.percentile * (features.numel() - 1), features.flatten()  # Too many for torch.quantile.
        below, above = (values.kthvalue(min(int(place) + step, len(values))).values for step in (1, 2))
        self.register_buffer("ceiling", below.lerp(above, place % 1))

    def compute(self, features: Tensor) -> Tensor:
        return -self._logits(features.minimum(self.ceiling)).logsumexp(1)


class SCALE(_WithHead):
    """The energy of rescaled features (Xu et al., 2024). Higher is more unfamiliar. `fit` needs the `head`.

    The score is −logsumexp(W·z·exp(r) + b), where r is the sum of z divided by the sum of its largest features. The
    paper's features come from a ReLU. A transformer's can be negative, so r is kept within ±50.

    Args:
        percentile: The share of a row's features that do not count among its largest.
    """

    def __init__(self, percentile: float = 0.85) -> None:
        super().__init__()
        self.percentile = _checked_share("percentile", percentile)

    def compute(self, features: Tensor) -> Tensor:
        largest = features.topk(max(features.shape[1] - round(features.shape[1] * self.percentile), 1)).values
        ratio = (features.sum(1) / largest.sum(1)).nan_to_num().clamp(-50, 50)
        return -self._logits(features * ratio.exp()[:, None]).logsumexp(1)


class FDBD(_WithHead):
    """fDBD, the distance to the decision boundaries (Liu and Qin, 2024). Higher is more unfamiliar.

    For the predicted class p, the distance to the boundary with class c is |f_p − f_c| / ‖w_p − w_c‖. The score is
    minus its mean over the other classes, divided by ‖z − μ‖, where μ is the mean training row. `fit` needs the `head`.
    """

    centre: Tensor
    spans: Tensor

    def _learn_from(self, features: Tensor) -> None:
        self.register_buffer("centre", features.mean(0))
        spans = torch.cdist(self.weight, self.weight, compute_mode="donot_use_mm_for_euclid_dist")
        self.register_buffer("spans", spans.clamp_min(1e-12))

    def compute(self, features: Tensor) -> Tensor:
        top, predicted = (logits := self._logits(features)).max(1)
        distance = ((top[:, None] - logits) / self.spans[predicted]).sum(1) / max(len(self.weight) - 1, 1)
        return -distance / (features - self.centre).norm(dim=1).clamp_min(1e-12)


class NNGuide(_WithHead):
    """Confidence guided by the nearest training rows (Park et al., 2023). Higher is more unfamiliar.

    Let s(z) = logsumexp(f). The score is −s(z) times the mean of the `k` largest s(zᵢ)·cos(z, zᵢ) over the training
    rows zᵢ. `fit` needs the `head`.

    Args:
        k: The number of neighbours. If there are fewer training rows, all are used.
    """

    bank: Tensor

    def __init__(self, k: int = 10) -> None:
        super().__init__()
        self.k = checked_k(k)

    def _learn_from(self, features: Tensor) -> None:
        self.register_buffer("bank", normalize(features) * self._logits(features).logsumexp(1, keepdim=True))

    def compute(self, features: Tensor) -> Tensor:
        unit, k = normalize(features), min(self.k, len(self.bank))
        parts = [unit] if torch.compiler.is_exporting() else unit.split(_QUERIES)
        guidance = torch.cat([(part @ self.bank.T).topk(k).values.mean(1) for part in parts])
        return -guidance * self._logits(features).logsumexp(1)
