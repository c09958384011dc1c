"""A guard as a scikit-learn classifier."""

import warnings
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from lightning_ood.corpus.examples import checked_label
from lightning_ood.corpus.out_of_scope import named_labels, out_of_scope_labels
from lightning_ood.errors import UserError
from lightning_ood.guard import Guard
from lightning_ood.guard.settings import DEFAULT_DETECTOR
from lightning_ood.tables.faults import RowFaults
from lightning_ood.texts import as_column, is_missing

__all__ = ["GuardClassifier"]

_UNSCORED = float(np.finfo(np.float32).max)  # scikit-learn's metrics refuse infinity.
_NOT_IN_Y = (
    "No row has the out_of_scope_label. If a meta-estimator has renumbered the labels, it takes those rows for one "
    "more class."
)


class GuardClassifier(ClassifierMixin, BaseEstimator):
    """A `Guard` for `Pipeline`, `cross_val_score` and `GridSearchCV`. `X` is a list of texts, or one column of them.

    It takes the keyword arguments of `Guard.fit`, and these three.

    Args:
        alpha: The share of familiar texts that may be rejected. By default it is the guard's own.
        rejected_label: What `predict` returns for a rejected text. By default that is the first out-of-scope label.
            If there is none, it is `out_of_scope` beside strings, and -1 beside numbers.
        reject: With False, `predict` always returns the likeliest class, as `VotingClassifier` needs.

    Attributes:
        classes_: The sorted labels of `y`, also those of out-of-scope rows.
        rejected_label_: What `predict` returns for a rejected text.
        guard_: The fitted guard, to be saved, served or asked for whole verdicts.
    """

    def __init__(
        self,
        *,
        alpha: float | None = None,
        rejected_label: Any = None,
        reject: bool = True,
        backbone: Any = None,
        freeze_encoder: bool | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        max_length: int = 512,
        classifier: Any = None,
        calibration: Iterable[str] | None = None,
        detector: str | Mapping[str, Any] = DEFAULT_DETECTOR,
        store_texts: bool = False,
        seed: int = 0,
        device: str | None = None,
        precision: Literal["float32", "bfloat16"] = "float32",
        reject_style: bool = False,
        exact: bool = False,
        revision: str | None = None,
        out_of_scope_label: Any = None,
    ) -> None:
        self.alpha = alpha
        self.rejected_label = rejected_label
        self.reject = reject
        self.backbone = backbone
        self.freeze_encoder = freeze_encoder
        self.epochs = epochs
        self.lr = lr
        self.max_length = max_length
        self.classifier = classifier
        self.calibration = calibration
        self.detector = detector
        self.store_texts = store_texts
        self.seed = seed
        self.device = device
        self.precision = precision
        self.reject_style = reject_style
        self.exact = exact
        self.revision = revision
        self.out_of_scope_label = out_of_scope_label

    def fit(self, X: Any, y: Any, groups: Iterable[Any] | None = None) -> Self:
        """Fit a guard, and return this estimator. Texts with the same one of `groups` stay in one split."""
        if y is None:
            raise UserError("GuardClassifier requires y to be passed, but the target y is None. Or use Guard.fit.")
        labels = column_or_1d(y, warn=True)
        faults = RowFaults()
        names = {str(faults.check(checked_label, label, f"y[{row}]")) for row, label in enumerate(labels)}
        faults.report()
        check_classification_targets(labels)
        options = self.get_params(deep=False)
        del options["alpha"], options["rejected_label"], options["reject"]
        if not self.reject and self.out_of_scope_label is None:
            options["out_of_scope_label"] = []  # A label that is never predicted must not be chosen for the user.
        if self.reject and labels.dtype == bool and self.rejected_label is None and self.out_of_scope_label is None:
            raise UserError("Any number would pass for True or False. Give a rejected_label, or set reject=False.")
        guard = Guard.fit(_texts(X), labels, groups=groups, **options)
        guard.predict([], self.alpha)  # Refuses a faulty alpha now.
        self.classes_ = np.unique(guard.classes or [] if self.classifier else labels)
        self.guard_ = guard
        outside = out_of_scope_labels(names, named := named_labels(options["out_of_scope_label"]))
        self._outside = [label for label in self.classes_ if str(label).strip() in outside]
        self.rejected_label_ = rejected = self._label_of_a_rejection()
        if named and not self._outside:
            warnings.warn(_NOT_IN_Y, stacklevel=2)
        if self.reject and isinstance(rejected, str) != isinstance(self.classes_[0], str):
            warnings.warn(
                f"scikit-learn's metrics cannot mix strings and numbers, such as {rejected!r} and {self.classes_[0]}.",
                stacklevel=2,
            )
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the likeliest class of each text, or `rejected_label_` if the text is rejected."""
        probabilities, accepted = self._judged(X)
        labels = self.classes_[probabilities.argmax(1)]
        if not self.reject:
            return labels
        rejected = self.rejected_label_
        if isinstance(rejected, str) != (labels.dtype.kind == "U"):  # NumPy would turn numbers into strings.
            labels = labels.astype(object)
        return np.where(accepted, labels, np.array(rejected, object if labels.dtype == object else None))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the probability of each of `classes_`, if the text is in scope. An empty text has equal ones.

        If `y` had out-of-scope rows, their label has a column too. It is the largest just if the text is rejected, and
        is not calibrated.
        """
        return self._judged(X)[0]

    def ood_score(self, X: Any) -> NDArray[np.float64]:
        """Return a score that is higher for more unfamiliar text. An empty text has the highest."""
        check_is_fitted(self)
        scores = (verdict.ood_score for verdict in self.guard_.predict(_texts(X)))
        return np.array([_UNSCORED if score is None else score for score in scores], float)

    def score_samples(self, X: Any) -> NDArray[np.float64]:
        """Return minus `ood_score`. scikit-learn's outlier detectors and `Pipeline` have this name and sign."""
        return -self.ood_score(X)

    def _label_of_a_rejection(self) -> Any:
        if self.rejected_label is not None:
            return self.rejected_label
        named = self.out_of_scope_label
        named = named if isinstance(named, Iterable) and not isinstance(named, str) else [named]
        if outside := [label for label in [*named, *self._outside] if label is not None]:
            return outside[0]
        if not isinstance(self.classes_[0], str):
            return next(number for number in count(-1, -1) if number not in self.classes_)
        return next(name for marks in count() if (name := "out_of_scope" + "_" * marks) not in self.classes_)

    def _judged(self, X: Any) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return the probabilities, and whether each text is accepted."""
        check_is_fitted(self)
        columns = {str(checked_label(label, "y")): column for column, label in enumerate(self.classes_)}
        verdicts = self.guard_.predict(_texts(X), self.alpha, top_k=len(columns))
        probabilities = np.zeros((len(verdicts), len(self.classes_)))
        for row, verdict in zip(probabilities, verdicts, strict=True):
            row += 0 if verdict.candidates else 1 / len(row)
            for candidate in verdict.candidates or ():
                row[columns[str(candidate.label)]] = candidate.probability
        if self._outside and self.reject:
            alpha = (self.alpha or self.guard_.alpha) * (1 + 1e-9)  # A p-value that equals alpha is a rejection.
            odds = [alpha / verdict.p_value if verdict.p_value else 2 for verdict in verdicts]
            probabilities[:, columns[str(self._outside[0]).strip()]] = probabilities.max(1) * odds
            probabilities /= probabilities.sum(1, keepdims=True)
        return probabilities, np.array([verdict.accepted for verdict in verdicts], bool)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags


def _texts(X: Any) -> Iterable[Any]:
    """A `ColumnTransformer` hands on one column as a table."""
    if getattr(X, "shape", ())[1:] == (1,):
        X = X[X.column_names[0]] if hasattr(type(X), "column_names") else np.asarray(X)[:, 0]
    texts = list(as_column(X, "X"))
    if odd := [text for text in texts if not isinstance(text, str) and not is_missing(text)]:
        raise UserError(f"`X` takes a string for each row, not {odd[0]!r:.60}.")
    return texts
