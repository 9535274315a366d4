"""Make a backbone quicker on a CPU, where PyTorch's own kernels and layouts are slow."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from fedcausal_app.common.hardware import has_amx, has_native_bf16


def quicken(network: nn.Module, device: torch.device, precision: str) -> None:
    """Change the network in place, for inference under `autocast` at this precision."""
    if device.type != "cpu":
        return
    avoid_weight_copies(network)
    if precision != "bf16" or not has_native_bf16():
        return
    # A transformer keeps the layout that its first convolution gives, and adds slowly in any other.
    network.to(memory_format=torch.channels_last)
    network.forward = partial(_with_quickest_attention, network.forward)
    fused = dict(filter(None, map(_take_gelu, list(network.modules()))))
    layer: Any
    for layer in network.modules():
        if _is_plain_linear(layer):
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().bfloat16())
            bias = None if layer.bias is None else layer.bias.detach().bfloat16()
            layer.forward = partial(_packed_linear, layer, weight, bias, fused.get(layer))


def _with_quickest_attention(forward: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    with quickest_attention(images.device):
        return forward(images)


def avoid_weight_copies(network: nn.Module) -> None:
    """Given frozen weights and the batch first, `MultiheadAttention` copies them for each token."""
    for layer in network.modules():
        if isinstance(layer, nn.MultiheadAttention) and layer.batch_first:
            layer.register_forward_pre_hook(_with_tokens_first_in_memory)


def _with_tokens_first_in_memory(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    # A tensor that is given twice must stay one, which the layer then projects once.
    moved = {id(x): x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs[:3]}
    return (*(moved[id(x)] for x in inputs[:3]), *inputs[3:])


def _is_plain_linear(layer: Any) -> bool:
    return getattr(type(layer), "forward", None) is nn.Linear.forward


def _packed_linear(
    layer: nn.Linear, weight: Tensor, bias: Tensor | None, form: str | None, inputs: Tensor
) -> Tensor:
    """oneDNN's product with weights that are laid out once, and with GELU in the same pass."""
    if torch.is_grad_enabled() or not torch.is_autocast_enabled("cpu"):  # as for a heat map
        plain = nn.Linear.forward(layer, inputs)
        return gelu(plain, approximate=form) if form else plain
    after = "gelu" if form else "none"
    output: Tensor = torch.ops.mkldnn._linear_pointwise(
        inputs.bfloat16(), weight, bias, after, [], form or ""
    )
    return output


def _take_gelu(block: nn.Module) -> tuple[nn.Module, str] | None:
    """Take GELU out of an MLP of transformers or timm. Returns the layer before, and its form."""
    kind = type(block).__name__
    name = "act" if kind == "Mlp" else "activation_fn" if kind.endswith("MLP") else ""
    first, activation = getattr(block, "fc1", None), getattr(block, name, None)
    first = getattr(first, "base_layer", first)  # under a merged LoRA
    if first is None or not (_is_plain_linear(first) and isinstance(activation, nn.Module)):
        return None
    values = torch.linspace(-4, 4, 33)
    for form in ("none", "tanh"):
        if torch.allclose(activation(values.clone()), gelu(values, approximate=form), atol=1e-6):
            setattr(block, name, nn.Identity())
            return first, form
    return None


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
