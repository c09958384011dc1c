"""The interface that every encoder implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from lightning_ood.encoders.passes import Values
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.tensors import Array, allocate_large_tensor, finite_tensor

# Two outputs that every encoder has beside its views. Each has one column, which is 1 for yes and 0 for no.
EMPTY = "is_empty"  # The encoder found nothing to read in the text.
TRUNCATED = "is_truncated"  # It read only a part of the text.

_BATCH_TEXTS = 512


class Encoder(ABC):
    """Turns texts into features. Subclass it, and give an instance to `Guard.fit` as the `backbone`.

    Attributes:
        views: The names of the kinds of features that it gives. A detector reads one as `pre.NAME`. The first is the
            main view, which the head and the default detector read.
    """

    views: Sequence[str] = ("embedding",)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__hash__ = object.__hash__  # type: ignore[method-assign]  # A dataclass would otherwise lose its hash.
        if isinstance(cls.views, str) or not cls.views:
            raise EncoderError(f'{cls.__name__}.views must list at least one name, as in views = ("words",).')

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> Mapping[str, Array]:
        """Return an array for each of `views`, with one row for each text. A text must always get the same row."""

    @abstractmethod
    def save(self, folder: Path) -> Mapping[str, Any] | None:
        """Write any files into `folder`, which is empty. Return the keyword arguments for `load`, as JSON values."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, **settings: Any) -> Self:
        """Return the encoder that `save` wrote into `folder`."""

    # The methods below are internal. Our encoders override them to give logits, and to use devices and processes.

    @property
    def num_classes(self) -> int:
        """The width of the output `logits`, which only a fine-tuned encoder has."""
        return 0

    def values(self, texts: Sequence[str], outputs: Collection[str], placement: Placement, label: str = "") -> Values:
        """Return a float32 CPU tensor for each of `outputs`, which are views, `EMPTY` or `TRUNCATED`."""
        values = {name: torch.zeros(len(texts), 1) for name in outputs if name in (EMPTY, TRUNCATED)}
        for start in range(0, len(texts), _BATCH_TEXTS):
            for name, rows in self._checked(texts[start : start + _BATCH_TEXTS]).items():
                if name in outputs:
                    if not start:
                        values[name] = allocate_large_tensor(len(texts), rows.shape[1])
                    values[name][start : start + len(rows)] = rows
        return values

    def unreadable_rows(self, texts: Sequence[str]) -> set[int]:
        """Return the positions of the texts of which it knows no part."""
        return set()

    def serve_on(self, device: torch.device) -> None:  # noqa: B027
        """Prepare to encode on `device` from now on."""

    def runs_concurrently(self, placement: Placement) -> bool:
        """Return whether several threads may call `values` at once."""
        return False

    def _checked(self, texts: Sequence[str]) -> Values:
        """Call `encode`, and turn any mistake in it into a message that names the class."""
        name = type(self).__name__
        try:
            found = self.encode(texts)
        except Exception as error:
            raise EncoderError(f"{name}.encode failed with {error!r}.") from error
        values = {}
        for view in self.views:
            try:
                rows = found[view]
                dense = rows.detach().cpu().float() if isinstance(rows, Tensor) else np.array(rows, np.float32)
                values[view] = finite_tensor(dense, "array", ndim=2)
                if len(values[view]) != len(texts):
                    raise ValueError(f"it has {len(values[view])} rows")
            except (LookupError, TypeError, ValueError) as error:
                raise EncoderError(
                    f"{name}.encode must return a dict that has {view!r}, as a dense array of numbers with one row for "
                    f"each of the {len(texts)} texts ({error!r})."
                ) from error
        return values


class EncoderError(UserError):
    """An encoder does not keep to the interface."""


class ExportableEncoder(Encoder):
    """An encoder that `lightning export` can write: a tokenizer, and a torch module that reads its token ids.

    Attributes:
        architecture: What messages call the model, such as `bert`.
        prompt: What goes before every text.
    """

    architecture: str
    prompt: str

    @property
    @abstractmethod
    def max_characters(self) -> int:
        """The most characters that are read of one text."""

    @abstractmethod
    def standalone_tokenizer(self) -> Tokenizer:
        """Return a tokenizer that truncates and pads as this encoder does, and needs no other library."""

    @abstractmethod
    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text."""

    @abstractmethod
    def of_padded(self, ids: Tensor, mask: Tensor, outputs: Collection[str]) -> Values:
        """Return each of `outputs` for a padded batch, using only operations that can be traced."""
