"""The contract that every detector keeps."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightning_ood.errors import UserError
from lightning_ood.tensors import Array, finite_tensor

CHUNK_ROWS = 2048


class Head(NamedTuple):
    """A classifier's last linear layer. `weight` has a row for each class."""

    weight: Tensor
    bias: Tensor


class Detector(nn.Module, ABC):
    """The base class of all detectors. Each gives a row of features one score, higher for more unfamiliar input.

    Call `fit` on in-distribution features, and then `score`. Both take tensors, arrays or nested lists.

    A subclass writes `compute` and, if it learns from the training data, `learn`. Whatever it keeps with
    `register_buffer` is saved in `state_dict()`, and can be loaded into a fresh instance.

    Attributes:
        needs: What `learn` takes as further keyword arguments, in float64: the `head`, with its `weight` and `bias`,
            or the features of a `background` of general texts.
        usual_view: What an instance reads when it is given to `OODTracker`.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    usual_view: ClassVar[str] = "ft.last_cls"
    input_dimensions: ClassVar[int] = 2
    # For a `learn` that converts its rows piece by piece and writes to none, which spares a float64 copy of them all.
    _takes_any_precision: ClassVar[bool] = False
    width: Tensor

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "learn" in vars(cls):
            cls._takes_any_precision = vars(cls).get("_takes_any_precision", False)

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("width", torch.tensor(0))  # Zero until fitted.

    def learn(self, features: Tensor, labels: Tensor) -> None:
        """Override this to learn from the training data. `fit` calls it, after checking the input.

        Args:
            features: The training rows in float64, of shape (rows, width).
            labels: Each row's class. The classes that occur are numbered from zero.
        """

    @abstractmethod
    def compute(self, features: Tensor) -> Tensor:
        """Override this to return a score for each row of `features`. `score` calls it on float64 chunks of rows."""

    @property
    def learns(self) -> bool:
        """Whether `fit` must come before `score`."""
        return type(self).learn is not Detector.learn

    @torch.no_grad()
    def fit(
        self, features: Array, labels: Array | None = None, *, head: Any = None, background: Array | None = None
    ) -> Self:
        """Fit on in-distribution data, and return the detector.

        Args:
            features: One row for each text, of shape (rows, width).
            labels: A string or number for each row. Without labels, all rows form one class.
            head: The `torch.nn.Linear` that turns these features into logits, or its `(weight, bias)`.
            background: The features of general texts. Like `head`, it is ignored unless the detector `needs` it.
        """
        rows = finite_tensor(features, "features", self.input_dimensions)
        if not rows.numel():
            raise UserError(f"{type(self).__name__} cannot be fitted on empty features.")
        given = np.zeros(len(rows)) if labels is None else labels.cpu() if isinstance(labels, Tensor) else labels
        if np.shape(given) != (len(rows),):
            raise UserError(f"{len(rows)} rows of features need as many labels, not shape {tuple(np.shape(given))}.")
        classes = torch.from_numpy(np.unique(given, return_inverse=True)[1]).to(rows.device)
        shared = self._takes_any_precision and rows.is_floating_point()
        given_too = {"head": head, "background": background}
        further = {need: self._checked_need(need, given_too.get(need), rows) for need in self.needs}
        self.learn(rows if shared else rows.to(torch.float64, copy=True), classes, **further)
        self.width = torch.tensor(rows.shape[-1], device=rows.device)
        return self

    @torch.no_grad()
    def score(self, features: Array) -> Tensor:
        """Return a float64 score for each row, higher for more unfamiliar input, on the device of `features`."""
        if torch.compiler.is_exporting():  # A graph can hold neither checks nor a loop over chunks.
            return self.compute(torch.as_tensor(features).to(torch.float64, copy=True)).double()
        name = type(self).__name__
        rows = finite_tensor(features, "features", self.input_dimensions)
        if self.learns and not self.width:
            raise UserError(f"{name} is not fitted. Call fit() on in-distribution features before score().")
        if self.width and rows.shape[-1] != self.width:
            raise UserError(f"{name} was fitted on {int(self.width)} features a row, and was given {rows.shape[-1]}.")
        if not len(rows):
            return rows.new_empty(0, dtype=torch.float64)
        device = self.width.device if self.learns else rows.device
        scores = rows.new_empty(len(rows), dtype=torch.float64)
        for chunk, place in zip(rows.split(CHUNK_ROWS), scores.split(CHUNK_ROWS), strict=True):
            found = finite_tensor(self.compute(chunk.to(device, torch.float64, copy=True)), f"scores of {name}", ndim=1)
            if len(found) != len(chunk):
                raise UserError(f"{name}.compute gave {len(found)} scores for {len(chunk)} rows. Return one a row.")
            place.copy_(found)
        return scores

    def _checked_need(self, need: str, given: Any, rows: Tensor) -> Head | Tensor:
        name = type(self).__name__
        if given is None:
            raise UserError(f"{name} needs the {need}. Call fit(features, labels, {need}=...).")
        matrix: Any = given
        bias: Any = None
        if need == "head":
            matrix, bias = (given.weight, given.bias) if isinstance(given, nn.Module) else given
        matrix = finite_tensor(matrix, need, ndim=2).to(rows.device, torch.float64, copy=True)
        if not len(matrix) or matrix.shape[1] != rows.shape[1]:
            raise UserError(
                f"{name}: the {need} has the shape {tuple(matrix.shape)}, and the features are {rows.shape[1]} wide. "
                "A head must be the layer that these very features enter."
            )
        if need != "head":
            return matrix
        bias = matrix.new_zeros(len(matrix)) if bias is None else finite_tensor(bias, "head's bias", ndim=1)
        return Head(matrix, bias.to(matrix, copy=True))

    def forward(self, features: Array) -> Tensor:
        return self.score(features)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        # The shapes of fitted buffers depend on the data, so a fresh instance takes them from the saved state.
        for key, value in state_dict.items():
            name = key.removeprefix(prefix)
            if key.startswith(prefix) and "." not in name and name not in self._parameters:
                self.register_buffer(name, torch.empty_like(value, device=self.width.device))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
