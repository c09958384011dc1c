"""LoRA through `peft`, and a model as it is without its adapters."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lightning_ood.errors import UserError


@dataclass(frozen=True)
class LoRA:
    """The settings of low-rank adapters (Hu et al., 2022). Only they and the head are trained.

    Args:
        rank: That of each layer's change.
        alpha: The change is scaled by alpha / rank.
        dropout: On the adapters' input.
        layers: The last parts of the names of the layers to adapt, such as `[q_proj, v_proj]`. By default they are all
            linear layers below the head.
    """

    __module__ = "lightning_ood.encoders"  # Its public name.

    rank: int = 8
    alpha: float = 16
    dropout: float = 0.0
    layers: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.rank < 1 or not self.alpha > 0 or not 0 <= self.dropout < 1:
            raise UserError(f"{self} needs a rank of at least 1, an alpha above 0, and a dropout from 0 to below 1.")

    @classmethod
    def of(cls, settings: Any) -> "LoRA":
        """Also take the settings as a dict, which is how a checkpoint has them."""
        try:
            return settings if isinstance(settings, cls) else cls(**settings)
        except TypeError:
            raise UserError(
                f"lora is {settings!r}. Give LoRA(rank=8), or a dict of rank, alpha, dropout and layers."
            ) from None


def add_adapters(model: Any, settings: LoRA) -> None:
    """Freeze `model`, and give it adapters in float32. They start out changing nothing."""
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError:
        raise UserError("LoRA needs peft. Install it: pip install peft") from None

    linear = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    endings = sorted({name.rpartition(".")[2] for name in linear})
    wanted = [settings.layers] if isinstance(settings.layers, str) else settings.layers or endings
    if absent := [each for each in wanted if not any(f".{name}".endswith(f".{each}") for name in linear)]:
        raise UserError(f"The model has no linear layer {absent[0]!r} to adapt. It has: {', '.join(endings)}.")
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        target_modules=[name for name in linear if any(f".{name}".endswith(f".{each}") for each in wanted)],
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear.values()),
    )
    inject_adapter_in_model(config, model)
    for name, layer in model.named_modules():
        if name.endswith(("lora_A", "lora_B")):
            layer.float()


def adapter_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weights for name, weights in model.state_dict().items() if ".lora_" in name}


def without_adapters(module: Any, merged: bool = False) -> Any:
    """Return a second module on the very same weights, which therefore moves between devices with the first.

    Unlike switching the adapters off, this leaves `module` alone, so both can run at once.

    Args:
        merged: Give each adapted layer new weights instead, which include its adapter's change.
    """
    layer = getattr(module, "base_layer", module)
    twin = copy(layer)
    own = {name: copy(value) for name, value in vars(twin).items() if isinstance(value, dict | set)}
    vars(twin).update(own, _parameters=layer._parameters, _buffers=layer._buffers)
    twin._modules = {
        name: child if child is None else without_adapters(child, merged) for name, child in layer._modules.items()
    }
    if merged and layer is not module:
        with torch.no_grad():
            weight = layer.weight.float() + module.get_delta_weight("default")
        twin._parameters = layer._parameters | {"weight": nn.Parameter(weight)}
    return twin
