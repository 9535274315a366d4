"""LoRA on a network's layers, through peft. Only B of W + BA trains, as in FFA-LoRA."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear


def add_lora(network: nn.Module, used: list[nn.Module], rank: int) -> None:
    """Put LoRA on each linear layer and inner convolution among `used`."""
    from peft import LoraConfig, inject_adapter_in_model

    def takes_lora(layer: nn.Module) -> bool:
        if isinstance(layer, nn.Conv2d):
            return layer.groups == 1 and layer.in_channels > 3
        return isinstance(layer, nn.Linear)

    targets = [name for name, one in network.named_modules() if one in used and takes_lora(one)]
    if not targets:
        return
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), network)
    # A is neither sent nor stored, so it must be the same with every release of every library.
    random = np.random.RandomState(0)
    for name in targets:
        layer: Any = network.get_submodule(name)
        down = layer.lora_A.default.weight.requires_grad_(False)
        bound = 1 / math.sqrt(down[0].numel())
        down.copy_(torch.from_numpy(random.uniform(-bound, bound, down.shape)))
        if type(layer.base_layer) is nn.Linear:
            layer.forward = partial(_in_one_product, layer)


def merge_lora(network: nn.Module) -> None:
    """Add BA to the weights, for quicker prediction. The network cannot train after this."""
    from peft.tuners.lora import LoraLayer

    for layer in network.modules():
        if isinstance(layer, LoraLayer):
            layer.merge()
            vars(layer).pop("forward", None)


def _in_one_product(layer: Any, inputs: Tensor) -> Tensor:
    """peft's own way, Wx + B(Ax), passes over the activations five times more."""
    base, down, up = layer.base_layer, layer.lora_A.default.weight, layer.lora_B.default.weight
    device = inputs.device.type
    is_mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if is_mixed else base.weight.dtype
    outputs: Tensor = _MergedLinear.apply(inputs.to(dtype), base.weight, base.bias, down, up)
    return outputs


class _MergedLinear(torch.autograd.Function):
    """(W + BA)x + b. It finds B's gradient from Ax, and so never that of the whole matrix."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor
    ) -> Tensor:
        # In place, which autocast leaves in float32: the sum is rounded once, as after a merge.
        merged = weight.clone().addmm_(up, down).to(inputs.dtype)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(merged, linear(inputs, down))
        return linear(inputs, merged, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        merged, reduced = ctx.saved_tensors
        of_inputs = gradient @ merged if ctx.needs_input_grad[0] else None
        of_up = reduced.reshape(-1, reduced.shape[-1]).T @ gradient.reshape(-1, len(merged))
        return of_inputs, None, None, None, of_up.T
