"""Linear heads, which label texts from an encoder's main view."""

import math
import warnings

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, normalize

from lightning_ood.progress import progress
from lightning_ood.selection import BestWeights

_INVERSE_PENALTIES = (1, 10, 100, 1000)
COSINE_SCALE = 12
_NEVER = -1e4  # The bias of a class that has no training row.


class LinearHead(nn.Linear):
    """Logistic regression: features in, logits out."""

    @classmethod
    def empty(cls, width: int, classes: int) -> "LinearHead":
        """Return a head whose weights are yet to be fitted or loaded. It draws no random numbers."""
        return cls(width, classes, device="meta").to_empty(device="cpu")

    @property
    def num_classes(self) -> int:
        return self.out_features

    def forward(self, features: Tensor) -> Tensor:
        """Compute wherever the features are."""
        return linear(self.inputs(features), self.rows().to(features), self.bias.to(features))

    def inputs(self, features: Tensor) -> Tensor:
        """Return what `rows` multiply."""
        return features

    def rows(self) -> Tensor:
        return self.weight

    @torch.no_grad()
    def fit(self, train: tuple[Tensor, Tensor], validation: tuple[Tensor, Tensor]) -> "LinearHead":
        """Fit on standardised features and their labels, with the penalty that gives the lowest validation loss."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        features, labels = train
        present = labels.unique()
        self.weight.zero_()
        self.bias.fill_(_NEVER)[present] = 0
        centre, spread = features.mean(0), features.std(0, correction=0)
        scale = (spread + 1e-3 * spread.mean() + 1e-12) * math.sqrt(features.shape[1])  # Rows of about length one.
        standard = ((features - centre) / scale).numpy()
        regression, best = LogisticRegression(max_iter=300, warm_start=True), BestWeights(self)
        fitted = present[1:] if len(present) == 2 else present  # Of two classes, scikit-learn models the second.
        with progress("Fitting the head", "penalties", len(_INVERSE_PENALTIES)) as bar:
            for inverse_penalty in _INVERSE_PENALTIES if len(present) > 1 else ():
                with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                    regression.set_params(C=inverse_penalty).fit(standard, labels.numpy())
                weight = torch.from_numpy(regression.coef_).float() / scale
                self.weight[fitted] = weight.to(self.weight)
                self.bias[fitted] = (torch.from_numpy(regression.intercept_).float() - weight @ centre).to(self.bias)
                if not best.offer(-float(cross_entropy(self(validation[0]), validation[1]))):
                    break
                bar.update()
        best.restore()
        return self


class CosineHead(LinearHead):
    """A prototype for each class. The logits are the cosines to them, times `COSINE_SCALE`."""

    def inputs(self, features: Tensor) -> Tensor:
        return COSINE_SCALE * normalize(features)

    def rows(self) -> Tensor:
        return normalize(self.weight.float())

    @torch.no_grad()
    def fit(self, train: tuple[Tensor, Tensor], validation: tuple[Tensor, Tensor]) -> "CosineHead":
        """Start each prototype at the mean of its class, so that fine-tuning has no head to learn first."""
        features, labels = train
        self.weight.copy_(normalize(torch.zeros(self.weight.shape).index_add_(0, labels, normalize(features))))
        self.bias.zero_()
        return self
