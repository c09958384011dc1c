"""Features of a user's own module, taken with their function from their loaders."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from lightning_ood.detectors.base import Head
from lightning_ood.encoders.passes import Values
from lightning_ood.encoders.placement import Placement
from lightning_ood.encoders.pooling import POOLINGS
from lightning_ood.errors import UserError, unknown
from lightning_ood.files import digest
from lightning_ood.progress import progress
from lightning_ood.scoring.views import Features, View
from lightning_ood.tensors import all_finite

Extract = Callable[[Any, Any], Mapping[str, Any]]

BACKGROUND = "background"
_KEYS = ("features", "logits", "labels", "penultimate", "log_length", *POOLINGS)


def fixed_batches(loader: Any, size: int | None) -> list[Any]:
    """Read a loader's rows once, so that every evaluation and every process has the same ones in the same order.

    A `DataLoader` is not run itself, since training may be using it. With an ordinary sampler, all rows of its data set
    are read, whatever its shuffling, sharding or `drop_last`. With a `size`, a random sample of about that many is.
    """
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    if not isinstance(loader, DataLoader):
        return list(loader)
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        sampler = None if isinstance(loader.dataset, IterableDataset) else deepcopy(loader.sampler)
        return list(DataLoader(loader.dataset, loader.batch_size, sampler=sampler, collate_fn=loader.collate_fn))
    if loader.batch_size and type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler):
        source: Any = loader.dataset
        rows = torch.randperm(len(getattr(loader.sampler, "data_source", source)))[:size].sort().values
        batches = [each.tolist() for each in rows.split(loader.batch_size)]
    else:
        batches = list(deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset}))
        if size and (total := sum(map(len, batches))) > size:
            batches = random.sample(batches, math.ceil(len(batches) * size / total))
    return list(DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn))


def _content(value: Any) -> Any:
    """Return plain data that stands for a batch's tensors, arrays, texts and numbers."""
    if isinstance(value, Tensor | np.ndarray):
        numbers = value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value
        return sha256(str(numbers.tolist()).encode() if numbers.dtype == object else numbers.tobytes()).hexdigest()
    if isinstance(value, Mapping | list | tuple):
        return list(map(_content, value.values() if isinstance(value, Mapping) else value))
    return value if isinstance(value, str | int | float) else None


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Run a LightningModule as its Trainer would in validation, and then put back each layer's mode."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad(), module.trainer.precision_plugin.val_step_context():
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def shared_pass(
    module: Any, batches: Sequence[Any], compute: Callable[[Any], Values], placement: Placement, label: str
) -> Values:
    """Apply `compute` to each batch, shared among the processes, and join the results in order."""
    own, computed = batches[placement.rank :: placement.world_size], []
    with _evaluating(module), progress("" if placement.rank else label, "batches", len(own)) as bar:
        for batch in own:
            computed.append(compute(batch))
            bar.update()
    shares = placement.gather(computed)
    joined = [shares[number % len(shares)][number // len(shares)] for number in range(len(batches))]
    return {key: torch.cat([values[key] for values in joined]) for key in joined[0]}


def as_rows(values: Any, what: str) -> Tensor:
    """Return a user's features or logits as a float32 matrix on the CPU."""
    rows = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
    if rows.ndim != 2:
        raise UserError(
            f"{what} must have a row for each text, and has the shape {tuple(rows.shape)}. Pool the tokens."
        )
    if not all_finite(rows):
        raise UserError(f"{what} holds NaN or infinity. Has the training diverged?")
    return rows


class Extraction:
    """Runs `extract` over the loaders of each split, and remembers what it gave before the first step.

    Attributes:
        before: By split, the features of the model before its first step.
        has_named_labels: Whether the labels are strings, which cannot be compared with the logits' positions.
    """

    def __init__(self, extract: Extract, loaders: Mapping[str, Iterable[Any]], sizes: Mapping[str, int | None]) -> None:
        self.extract, self.loaders, self._sizes = extract, loaders, sizes
        self.before: dict[str, Values] = {}
        self.has_named_labels = False
        self._batches: dict[str, list[Any]] = {}
        self._hashes: dict[str, str] = {}  # Of each split's batches.
        self._hashes_before: dict[str, str] = {}

    def remember(self, before: dict[str, Values]) -> None:
        self.before, self._hashes_before = before, dict(self._hashes)

    def has_past(self, split: str) -> bool:
        """Return whether `before` is of this split's very rows, which in a continued run it may not be."""
        return self._hashes_before.get(split) == self._hashes[split]

    def state_dict(self) -> dict[str, Any]:
        return {"features": self.before, "hashes": self._hashes_before}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.before, self._hashes_before = state["features"], state["hashes"]

    def run(self, module: Any, placement: Placement) -> dict[str, Values]:
        found = {}
        for name, loader in self.loaders.items():
            if name not in self._batches:  # All take rank 0's, since a loader may give each process others.
                own = [] if placement.rank else fixed_batches(loader, self._sizes[name])
                self._batches[name] = placement.gather(own)[0]
                self._hashes[name] = digest(_content(self._batches[name]))
            if not self._batches[name]:
                raise UserError(f"The tracker's loader {name!r} has no batch.")
            found[name] = shared_pass(
                module, self._batches[name], lambda batch: self._values(module, batch), placement, f"Tracking {name}"
            )
        return found

    def _values(self, module: Any, batch: Any) -> Values:
        trainer, batch = module.trainer, deepcopy(batch)  # `extract` may take the labels out of it.
        hook = "on_before_batch_transfer"  # A DataModule's takes precedence, as in training.
        is_datas = (
            trainer.datamodule is not None
            and getattr(type(trainer.datamodule), hook).__qualname__ != f"DataHooks.{hook}"
        )
        batch = getattr(trainer.datamodule if is_datas else module, hook)(
            trainer.precision_plugin.convert_input(batch), 0
        )
        given = self.extract(module, trainer.strategy.batch_to_device(batch))
        if not isinstance(given, Mapping) or given.get("features") is None:
            raise UserError('`extract` must return a dict with "features", and if it can "logits" and "labels".')
        for key in given.keys() - _KEYS:
            raise unknown("key from `extract`:", key, _KEYS)
        values = {key: self._tensor(key, rows) for key, rows in given.items() if rows is not None}
        if odd := [key for key, rows in values.items() if rows.shape[:1] != values["features"].shape[:1]]:
            raise UserError(f"`extract` must give one of {odd[0]!r} for each row of 'features'.")
        return values

    def _tensor(self, key: str, values: Any) -> Tensor:
        if key == "labels":
            labels = np.asarray(values.cpu().double() if isinstance(values, Tensor) else values)
            if labels.dtype.kind in "UO":  # A hash gives the same number in every process.
                self.has_named_labels = True
                return torch.tensor([int(digest(str(label))[:15], 16) for label in labels.flat])
            return torch.from_numpy(labels).flatten()
        if key == "logits" and (values := torch.as_tensor(values)).shape[1:] in ((), (1,)):
            values = pad(values.reshape(-1, 1), (1, 0))  # One logit stands for two classes, the first at 0.
        return as_rows(values, f"{key!r} from `extract`")

    def views_of(self, split: str, now: Values, views: Iterable[View]) -> Features:
        """A view reads what `extract` gave under the name of its pooling, or else the `features`."""
        features = {}
        for view in views:
            values = self.before[split] if view.source == "pre" else now
            features[view] = values.get(view.output, values["features"])
        return features


@dataclass
class ExtractedSupplies:
    module: nn.Module
    extraction: Extraction
    found: Mapping[str, Values]

    def head(self) -> Head:
        """Find the layer by what it does: it turns the features into the logits."""
        train = self.found["train"]
        features, logits = train.get("penultimate", train["features"])[:64], train["logits"][:64]
        for layer in self.module.modules():
            if isinstance(layer, nn.Linear) and layer.in_features == features.shape[1]:
                weight = layer.weight.detach().float().cpu()
                bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().float().cpu()
                if len(weight) == 1:
                    weight, bias = pad(weight, (0, 0, 1, 0)), pad(bias, (1, 0))
                error = (features @ weight.T + bias - logits).norm() if len(weight) == logits.shape[1] else math.inf
                if error <= 0.05 * logits.norm():  # Room for 16 bits.
                    return Head(weight, bias)
        raise UserError(
            "A detector reads the head, and no nn.Linear of the module turns the `features` into the `logits`. Have "
            '`extract` also return that layer\'s input as "penultimate".'
        )

    def background(self, views: Sequence[View]) -> Features:
        return self.extraction.views_of(BACKGROUND, self.found[BACKGROUND], views)
