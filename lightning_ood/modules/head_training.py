"""Training a head on fixed features: the first stage of LP-FT (Kumar et al., 2022)."""

import torch
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm.auto import trange

from lightning_ood.encoding.encoder import Encoder
from lightning_ood.metrics.classification import classification_metrics

_RATE = 1e-3
_BATCH_SIZE = 64


def train_head(
    encoder: Encoder,
    head: list[nn.Parameter],
    train: tuple[Tensor, Tensor],
    validation: tuple[Tensor, Tensor],
    epochs: int,
    metric: str,
) -> None:
    """Train `head` on pairs of `last_cls` features and labels, and keep its best epoch by the validation `metric`."""
    optimiser = torch.optim.Adam(head, lr=_RATE)
    features, labels = (tensor.to(head[0].device) for tensor in train)
    best_value, best_weights = -1.0, []
    for _ in trange(epochs, desc="LP-FT, head", delay=1, disable=getattr(rank_zero_only, "rank", 0) > 0):
        encoder.train()
        for rows in torch.randperm(len(labels)).split(_BATCH_SIZE):
            loss = cross_entropy(encoder.head(features[rows].to(head[0].dtype)), labels[rows])
            loss.backward(inputs=head)
            optimiser.step()
            optimiser.zero_grad()
        encoder.eval()
        with torch.no_grad():
            predictions = encoder.head(validation[0].to(head[0])).argmax(1)
        if (value := classification_metrics(predictions, validation[1])[metric]) > best_value:
            best_value, best_weights = value, [weights.detach().clone() for weights in head]
    for weights, best in zip(head, best_weights, strict=True):
        weights.detach().copy_(best)
    encoder.train()
