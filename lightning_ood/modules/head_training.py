"""Training a head on fixed features: for a frozen encoder, or as the first stage of LP-FT (Kumar et al., 2022)."""

import math
import warnings
from collections.abc import Callable

import torch
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm.auto import trange

from lightning_ood.encoding.encoder import Encoder
from lightning_ood.progress import progress

_RATE = 1e-3
_BATCH_SIZE = 64
_INVERSE_PENALTIES = (1, 10, 100, 1000)
_NEVER = -1e4  # The bias of a class that has no training row.


def train_head(
    encoder: Encoder,
    head: list[nn.Parameter],
    train: tuple[Tensor, Tensor],
    validation: tuple[Tensor, Tensor],
    epochs: int,
    quality: Callable[[Tensor, Tensor], float],
) -> None:
    """Train `head` on pairs of `last_cls` features and labels, and keep its best epoch by `quality` on validation."""
    optimiser = torch.optim.Adam(head, lr=_RATE)
    features, labels = (tensor.to(head[0].device) for tensor in train)
    best_value, best_weights = -math.inf, []
    for _ in trange(epochs, desc="LP-FT, head", delay=1, disable=getattr(rank_zero_only, "rank", 0) > 0):
        encoder.train()
        for rows in torch.randperm(len(labels)).split(_BATCH_SIZE):
            loss = cross_entropy(encoder.head(features[rows].to(head[0].dtype)), labels[rows])
            loss.backward(inputs=head)
            optimiser.step()
            optimiser.zero_grad()
        encoder.eval()
        with torch.no_grad():
            logits = encoder.head(validation[0].to(head[0]))
        if (value := quality(logits, validation[1])) > best_value:
            best_value, best_weights = value, [weights.detach().clone() for weights in head]
    for weights, best in zip(head, best_weights, strict=True):
        weights.detach().copy_(best)
    encoder.train()


@torch.no_grad()
def fit_linear(linear: nn.Linear, train: tuple[Tensor, Tensor], validation: tuple[Tensor, Tensor]) -> None:
    """Logistic regression on standardised features, with the penalty that gives the lowest validation loss."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    features, labels = train
    present = labels.unique()
    weight, bias = torch.zeros(linear.weight.shape), torch.full(linear.bias.shape, _NEVER).index_fill(0, present, 0)
    best = math.inf, weight, bias
    centre, spread = features.mean(0), features.std(0, correction=0)
    scale = (spread + 1e-3 * spread.mean() + 1e-12) * math.sqrt(features.shape[1])  # Rows of about length one.
    standard = ((features - centre) / scale).numpy()
    regression = LogisticRegression(max_iter=300, warm_start=True)
    free = present[1:] if len(present) == 2 else present  # Of two classes, scikit-learn models the second.
    with progress("Fitting the head", "penalties", len(_INVERSE_PENALTIES)) as bar:
        for inverse_penalty in _INVERSE_PENALTIES if len(present) > 1 else ():
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                regression.set_params(C=inverse_penalty).fit(standard, labels.numpy())
            weight = weight.index_copy(0, free, torch.from_numpy(regression.coef_).float() / scale)
            bias = bias.index_copy(0, free, torch.from_numpy(regression.intercept_).float() - weight[free] @ centre)
            loss = float(cross_entropy(validation[0] @ weight.T + bias, validation[1]))
            if loss >= best[0]:
                break
            best = loss, weight, bias
            bar.update()
    linear.weight.copy_(best[1])
    linear.bias.copy_(best[2])
