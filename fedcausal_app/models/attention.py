"""Attention as two matrix products, where PyTorch's fused kernel for CPUs is slower than that."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from fedcausal_app.common.hardware import has_amx


def quickest_attention(device: torch.device) -> AbstractContextManager[object]:
    """The fused kernel's backward pass is slow on a CPU, and so is its bfloat16 without AMX."""
    is_slow = torch.is_grad_enabled() or (torch.is_autocast_enabled("cpu") and not has_amx())
    return _Unfused() if device.type == "cpu" and is_slow else nullcontext()


class _Unfused(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        if func is scaled_dot_product_attention and len(args) == 3:
            scale = options.pop("scale", None)
            if not any(isinstance(value, Tensor) or value for value in options.values()):
                return _attend(scale, *args)  # with no mask, dropout or shared heads
        return func(*args, **kwargs or {})


def _attend(scale: float | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    # The softmax ignores what all keys share, and half precision rounds smaller scores less.
    key = key - key.detach().mean(dim=-2, keepdim=True)
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.transpose(-2, -1)
    return scores.softmax(dim=-1) @ value
