"""Emulates 16-bit matrix products on a CPU that lacks the instructions. There, torch's own take five times as long."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PRODUCTS = {
    functional.linear,
    functional.scaled_dot_product_attention,
    functional.conv1d,
    torch.addmm,
    torch.bmm,
    torch.matmul,
    Tensor.matmul,
}
_INSTRUCTIONS = {torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"), torch.float16: ("amx_fp16",)}

RoundedWeights = dict[Tensor, Tensor]


@cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether torch will use this CPU's instructions for `dtype`. False if torch is too old to say."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    usable = any(map(capabilities.get, _INSTRUCTIONS[dtype])) and torch.backends.mkldnn.is_available()
    return usable and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class EmulatedProducts(TorchFunctionMode):
    """Under autocast, round a product's inputs and its result to 16 bits, and multiply in float32.

    Hardware does the same, since it adds up in float32. So features are rounded as they were in a guard's calibration.

    Args:
        weights: A cache of the rounded weights. The model's weights must not change while it is in use.
    """

    def __init__(self, dtype: torch.dtype, weights: RoundedWeights) -> None:
        super().__init__()
        self.dtype = dtype
        self.weights = weights

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and torch.is_autocast_enabled("cpu") and args[0].dtype != torch.float64:
            return self._product(func, args, kwargs or {})
        return func(*args, **kwargs or {})

    @torch.compiler.disable
    def _product(self, func: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            options = {name: self._rounded(value) for name, value in kwargs.items()}
            return func(*map(self._rounded, args), **options).to(self.dtype)

    def _rounded(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        if not isinstance(value, nn.Parameter):
            return value.to(self.dtype).float()
        if value not in self.weights:
            self.weights[value] = value.to(self.dtype).float()
        return self.weights[value]
