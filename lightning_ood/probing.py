"""How much of a property can be read from frozen features: a classifier's test accuracy, chosen on validation."""

import warnings
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lightning_ood.progress import progress
from lightning_ood.selection import BestWeights

Examples = tuple[Tensor, Tensor]  # features, labels

_INVERSE_PENALTIES = (0.01, 0.1, 1.0)
_GRID = list(product((50, 100, 200), (0.0, 0.1, 0.2), (1e-5, 1e-4, 1e-3, 1e-2)))  # width, dropout, L2
_BATCH_SIZE, _EPOCHS_A_CHECK, _CHECKS, _PATIENCE = 64, 4, 50, 6


def chance(labels: Tensor) -> float:
    """The accuracy of always naming the commonest class.

    >>> chance(torch.tensor([0, 1, 1, 2]))
    0.5
    """
    return int(labels.bincount().max()) / len(labels)


def logistic(train: Examples, validation: Examples, test: Examples) -> float:
    """Logistic regression on standardised features. The stronger penalty wins a tie."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(train[0].cpu().numpy())
    fitting, choosing, testing = (
        (scaler.transform(features.cpu().numpy()), labels.cpu().numpy())
        for features, labels in (train, validation, test)
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        models = [LogisticRegression(C=value, tol=1e-3).fit(*fitting) for value in _INVERSE_PENALTIES]
    return float(max(models, key=lambda model: model.score(*choosing)).score(*testing))


def senteval(train: Examples, validation: Examples, test: Examples) -> float:
    """The best of SentEval's 36 networks (Conneau and Kiela, 2018). It reseeds torch, and runs where the data is."""
    best, accuracy = -1.0, 0.0
    with progress("Probing", "networks", len(_GRID)) as bar, torch.inference_mode(False), torch.enable_grad():
        features, labels = (tensor.clone() for tensor in train)  # Tensors from inference mode cannot train anything.
        for settings in _GRID:
            network, validated = _trained(*settings, (features, labels), validation)
            if validated > best:
                best, accuracy = validated, _accuracy(network, test)
            bar.update()
    return accuracy


def _trained(width: int, dropout: float, l2: float, train: Examples, validation: Examples) -> tuple[nn.Module, float]:
    features, labels = train
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(features.shape[1], width), nn.Dropout(dropout), nn.Sigmoid(), nn.Linear(width, int(labels.max()) + 1)
    ).to(features)
    optimiser = torch.optim.Adam(network.parameters(), lr=1e-3, weight_decay=l2)
    best, misses = BestWeights(network), 0
    for _ in range(_CHECKS):
        network.train()
        for _ in range(_EPOCHS_A_CHECK):
            for rows in torch.randperm(len(labels), device=labels.device).split(_BATCH_SIZE):
                optimiser.zero_grad()
                cross_entropy(network(features[rows]), labels[rows]).backward()
                optimiser.step()
        misses += not best.offer(_accuracy(network, validation))
        if misses == _PATIENCE:  # In total, not in a row.
            break
    best.restore()
    return network, best.quality


@torch.no_grad()
def _accuracy(network: nn.Module, examples: Examples) -> float:
    features, labels = examples
    return int((network.eval()(features).argmax(1) == labels).sum()) / len(labels)


CLASSIFIERS: dict[str, Callable[[Examples, Examples, Examples], float]] = {"logistic": logistic, "senteval": senteval}
