"""Make a backbone quicker on a CPU, where PyTorch's own kernels and layouts are slow."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from fedcausal_app.common.hardware import DTYPES, has_amx, has_onednn, is_quick_in
from fedcausal_app.models import int8
from fedcausal_app.models.backbones import Backbone


def quicken(backbone: Backbone, device: torch.device, precision: str) -> None:
    """Change the backbone in place, for inference under `autocast` at this precision."""
    if device.type != "cpu":
        return
    avoid_weight_copies(backbone)
    if not (has_onednn() and is_quick_in(precision, device)):
        return
    if precision == "int8":
        _quantise_layers(backbone)
    else:
        _pack_layers(backbone, precision)


def _quantise_layers(backbone: Any) -> None:
    layer: Any
    for layer, sizes in int8.input_sizes(backbone).items():
        if _is_plain_linear(layer):
            _replace(layer, int8.quantised(layer, sizes), "int8")
    backbone.forward = partial(_few_at_a_time, backbone.forward)


def _pack_layers(backbone: Any, precision: str) -> None:
    if precision == "bf16":
        # A transformer keeps the layout of its first convolution, and adds slowly in any other.
        backbone.to(memory_format=torch.channels_last)
        backbone.forward = partial(_with_quickest_attention, backbone.forward)
    fused = dict(filter(None, map(_take_gelu, list(backbone.modules()))))
    for layer in filter(_is_plain_linear, backbone.modules()):
        form = fused.get(layer)
        _replace(layer, _packed(layer, DTYPES[precision], form), precision, form)


def _few_at_a_time(forward: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """int8 passes over the activations many times, which is quick only within the CPU's cache."""
    count = max(2**17 // images.shape[-1] ** 2, 1)
    return torch.cat([forward(part) for part in images.split(count)])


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


def _replace(
    layer: Any, quick: Callable[[Tensor], Tensor], precision: str, form: str | None = None
) -> None:
    """Let `quick` do the layer's work in inference, but not for a heat map or an export."""

    def forward(inputs: Tensor) -> Tensor:
        is_inference = not (torch.is_grad_enabled() or torch.compiler.is_exporting())
        if is_inference and torch.is_autocast_enabled("cpu") == (precision == "bf16"):
            return quick(inputs)
        plain = nn.Linear.forward(layer, inputs)
        return gelu(plain, approximate=form) if form else plain

    layer.forward = forward


def _packed(layer: nn.Linear, dtype: torch.dtype, form: str | None) -> Callable[[Tensor], Tensor]:
    """oneDNN's product with weights that are laid out once, and with GELU in the same pass."""
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype))
    bias = None if layer.bias is None else layer.bias.detach().to(dtype)
    after = "gelu" if form else "none"
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(
        inputs.to(dtype), weight, bias, after, [], form or ""
    )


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
