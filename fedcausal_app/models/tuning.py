"""A pretrained encoder whose own weights stay frozen, under a few that train.

What trains is a change that starts at zero, and the layers' weights depend on it linearly. So the
mean of the sites' changes gives exactly the mean of their layers.
"""

import math
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils import parametrize

from fedcausal_app.errors import InputError
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.depths import layers_in_use, repeated_blocks
from fedcausal_app.models.quick import quickest_attention


class TunedBackbone(Backbone):
    """`pretrained`, under `tune=lora` or `last-blocks`. Its `state_dict` has only what trains."""

    def __init__(self, pretrained: Backbone, tune: str, lora_rank: int, tuned_blocks: int) -> None:
        super().__init__(pretrained.network, pretrained.width, pretrained.preprocessing)
        self.taps, self.widths = pretrained.taps, pretrained.widths
        self.eval().requires_grad_(False)
        used = layers_in_use(self.network, self.blank())  # LoRA on any other would be ignored
        if tune == "lora":
            _add_lora(self.network, used, lora_rank)
        else:
            for block in repeated_blocks(self.network, used)[-tuned_blocks:]:
                _add_changes(block)
        trained = {name for name, value in self.named_parameters() if value.requires_grad}
        if not trained:
            raise InputError(
                f"tune={tune} finds no layer to train in this backbone. "
                "Set tune=head, or frozen=false to train all of it."
            )
        self._fixed = self.state_dict().keys() - trained
        nn.Module.register_state_dict_post_hook(self, _leave_out_fixed)
        nn.Module.register_load_state_dict_post_hook(self, _excuse_fixed)

    def train(self, mode: bool = True) -> Self:
        """The network keeps its batch-norm statistics, which belong to the pretrained weights."""
        self.training = mode
        self.network.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Features as (image, width)."""
        with quickest_attention(images.device):
            return super().forward(images)

    def merge(self) -> None:
        """Add LoRA's product to the weights, for quicker prediction. It cannot train after this."""
        from peft.tuners.lora import LoraLayer

        for layer in self.network.modules():
            if isinstance(layer, LoraLayer):
                layer.merge()
                vars(layer).pop("forward", None)


def _leave_out_fixed(backbone: TunedBackbone, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in backbone._fixed:
        del state[prefix + name]


def _excuse_fixed(backbone: TunedBackbone, report: Any) -> None:
    def is_fixed(key: str) -> bool:
        return key[key.find("network.") :] in backbone._fixed

    report.missing_keys[:] = [key for key in report.missing_keys if not is_fixed(key)]


class _Change(nn.Module):
    def __init__(self, pretrained: Tensor) -> None:
        super().__init__()
        self.change = nn.Parameter(torch.zeros_like(pretrained))

    def forward(self, pretrained: Tensor) -> Tensor:
        return pretrained + self.change


def _add_changes(block: nn.Module) -> None:
    for layer in list(block.modules()):
        for name, parameter in list(layer.named_parameters(recurse=False)):
            parametrize.register_parametrization(layer, name, _Change(parameter))


def _add_lora(network: nn.Module, used: list[nn.Module], rank: int) -> None:
    """Put LoRA on each linear layer and inner convolution among `used`, through peft.

    Only B of W + BA trains, as in FFA-LoRA.
    """
    from peft import LoraConfig, inject_adapter_in_model

    def takes_lora(layer: nn.Module) -> bool:
        if isinstance(layer, nn.Conv2d):
            return layer.groups == 1 and layer.in_channels > 3
        return isinstance(layer, nn.Linear)

    targets = [name for name, part in network.named_modules() if part in used and takes_lora(part)]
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
