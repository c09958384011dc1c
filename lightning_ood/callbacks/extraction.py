"""Features of a user's own module, taken with their function from their loaders."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from lightning_ood.detectors.base import Head
from lightning_ood.encoders.passes import Values
from lightning_ood.encoders.placement import Placement
from lightning_ood.errors import UserError
from lightning_ood.progress import progress
from lightning_ood.scoring.views import Features, View
from lightning_ood.tensors import all_finite

Extract = Callable[[Any, Any], Mapping[str, Any]]

BACKGROUND = "background"


def fixed_batches(loader: Any, size: int | None) -> list[Any]:
    """Read a loader once, so that every evaluation and every process has the same rows in the same order.

    An ordinary loader is not run itself, which could change the order of training, but its data set is read: all rows
    whatever its shuffling, sharding or `drop_last`, or a random `size` of them.
    """
    torch.manual_seed(0)
    is_sized = isinstance(loader, DataLoader) and loader.batch_size and not isinstance(loader.dataset, IterableDataset)
    if is_sized and type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler):
        rows = sorted(torch.randperm(len(loader.dataset))[:size].tolist())
        return list(DataLoader(loader.dataset, loader.batch_size, sampler=rows, collate_fn=loader.collate_fn))
    return list(loader)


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
    """

    def __init__(self, extract: Extract, loaders: Mapping[str, Iterable[Any]], sizes: Mapping[str, int | None]) -> None:
        self.extract, self.loaders, self._sizes = extract, loaders, sizes
        self.before: dict[str, Values] = {}
        self._batches: dict[str, list[Any]] = {}

    def run(self, module: Any, placement: Placement) -> dict[str, Values]:
        found = {}
        for name, loader in self.loaders.items():
            if name not in self._batches:  # All take rank 0's, since a loader may give each process others.
                own = [] if placement.rank else fixed_batches(loader, self._sizes[name])
                self._batches[name] = placement.gather(own)[0]
            if not self._batches[name]:
                raise UserError(f"The tracker's loader {name!r} has no batch.")
            found[name] = shared_pass(
                module, self._batches[name], lambda batch: self._values(module, batch), placement, f"Tracking {name}"
            )
        return found

    def _values(self, module: Any, batch: Any) -> Values:
        trainer, batch = module.trainer, deepcopy(batch)  # `extract` may take the labels out of it.
        batch = module.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        given = self.extract(module, trainer.strategy.batch_to_device(batch))
        if not isinstance(given, Mapping) or given.get("features") is None:
            raise UserError('`extract` must return a dict with "features", and if it can "logits" and "labels".')
        values = {
            key: torch.as_tensor(rows).cpu() if key == "labels" else as_rows(rows, f"{key!r} from `extract`")
            for key, rows in given.items()
            if rows is not None
        }
        if odd := [key for key, rows in values.items() if rows.shape[:1] != values["features"].shape[:1]]:
            raise UserError(f"`extract` gave other numbers of rows for {odd[0]!r} and for 'features'.")
        return values

    def views_of(self, split: str, now: Values, views: Iterable[View]) -> Features:
        """Every pooling is the `features`, unless `extract` gives one under its own name."""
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
        heads = [
            Head(weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().float().cpu())
            for layer in self.module.modules()
            if isinstance(layer, nn.Linear) and layer.weight.shape == (logits.shape[1], features.shape[1])
            for weight in [layer.weight.detach().float().cpu()]
        ]
        for head in heads:
            if (features @ head.weight.T + head.bias - logits).norm() <= 0.05 * logits.norm():  # Room for 16 bits.
                return head
        raise UserError(
            "A detector reads the head, and no nn.Linear of the module turns the `features` into the `logits`. Have "
            '`extract` also return that layer\'s input as "penultimate".'
        )

    def background(self, views: Sequence[View]) -> Features:
        return self.extraction.views_of(BACKGROUND, self.found[BACKGROUND], views)
