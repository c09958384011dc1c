"""From a transformer's last token states to a sentence embedding, by a recipe that is plain JSON.

Sentence-transformers takes seconds to import, so a saved guard follows the recipe without it. `published.py` has the
library write the recipe, and check the result.

A recipe has:
    poolings: The library's names for the poolings, which are joined side by side.
    unpooled_tokens: How many tokens at the start, those of the prompt, no pooling reads.
    layers: The `kind` and the settings of each further layer.
    dimensions: How many of the embedding's first columns are kept, or None for all.
    prompt: What goes before every text.
    lower_case: Whether texts are put in lower case.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ood.encoders.devices import on_device, without_autocast
from lightning_ood.encoders.pooling import TOKEN_STATES

Recipe = dict[str, Any]

MEAN_ONLY: Recipe = {
    "poolings": ["mean"],
    "unpooled_tokens": 0,
    "layers": [],
    "dimensions": None,
    "prompt": "",
    "lower_case": False,
}
ACTIVATIONS = {name: getattr(nn, name) for name in ("Identity", *nn.modules.activation.__all__)}


def _mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1)


def _max(states: Tensor, read: Tensor) -> Tensor:
    return states.masked_fill(read == 0, -torch.inf).amax(1).masked_fill(read.sum(1) == 0, 0)


# Each takes the states (texts, tokens, width), which tokens to read (texts, tokens, 1) and their places, from 1.
POOLINGS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "cls": lambda states, read, places: _at(states, read.argmax(1)),
    "lasttoken": lambda states, read, places: _at(states * read, (read * places).argmax(1)),
    "max": lambda states, read, places: _max(states, read),
    "mean": lambda states, read, places: _mean(states, read),
    "mean_sqrt_len_tokens": lambda states, read, places: _mean(states, read) * read.sum(1).sqrt(),
    "weightedmean": lambda states, read, places: _mean(states, read * places),
}


def _at(states: Tensor, token: Tensor) -> Tensor:
    return states.gather(1, token[:, None].expand(-1, 1, states.shape[2]))[:, 0]


class _Dense(nn.Module):
    def __init__(
        self, in_features: int, out_features: int, bias: bool, activation: str, use_residual: bool = False
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)
        self.activation_function = ACTIVATIONS[activation]()
        self.residual: nn.Module | None = None
        if use_residual:
            same_width = in_features == out_features
            self.residual = nn.Identity() if same_width else nn.Linear(in_features, out_features, bias=False)

    def forward(self, rows: Tensor) -> Tensor:
        result = self.activation_function(self.linear(rows))
        return result if self.residual is None else result + self.residual(rows)


class _LayerNorm(nn.Module):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dimension)

    def forward(self, rows: Tensor) -> Tensor:
        return self.norm(rows)


class _Normalize(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.normalize(rows)


# They and their weights are named as in the library.
LAYERS: dict[str, Callable[..., nn.Module]] = {"Dense": _Dense, "LayerNorm": _LayerNorm, "Normalize": _Normalize}


def _layer(kind: str, **settings: Any) -> nn.Module:
    return LAYERS[kind](**settings)


class Embedder(nn.Module):
    """Follows a recipe. `weights` are those of its `layers`.

    Attributes:
        reads: The encoder's output that it takes. The usual pooling is one that the encoder has, without any padding.
    """

    def __init__(self, recipe: Recipe, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.recipe = recipe
        self.reads = "last_avg" if recipe["poolings"] == ["mean"] and not recipe["unpooled_tokens"] else TOKEN_STATES
        self.layers = nn.Sequential(*(_layer(**settings) for settings in recipe["layers"]))
        self.layers.load_state_dict(weights)

    def forward(self, output: Tensor, lengths: Tensor) -> Tensor:
        """Take the output that it `reads`, and each text's number of tokens."""
        with without_autocast(output.device):
            pooled = self._pooled(output, lengths) if self.reads == TOKEN_STATES else output
            return self.layers(pooled)[:, : self.recipe["dimensions"]]

    def _pooled(self, states: Tensor, lengths: Tensor) -> Tensor:
        places = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
        is_real = places <= on_device(lengths, states.device)[:, None, None]
        read = (is_real & (places > self.recipe["unpooled_tokens"])).float()
        return torch.cat([POOLINGS[name](states, read, places) for name in self.recipe["poolings"]], dim=1)


def upgraded(recipe: Recipe, weights: dict[str, Tensor], causal: bool) -> tuple[Recipe, dict[str, Tensor]]:
    """Return a stored recipe and its weights in today's form. An earlier one still computes what it did."""
    if "dimensions" in recipe:
        return recipe, weights
    names = {"last_avg": "mean", "last_max": "max", "last_cls": "lasttoken" if causal else "cls"}
    recipe = MEAN_ONLY | recipe | {"poolings": [names[name] for name in recipe["poolings"]]}
    return recipe, {key.replace(".0.", ".linear."): value for key, value in weights.items()}
