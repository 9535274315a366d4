"""Linear layers in int8, for CPUs. Each token has its own scale, so no image affects another."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from fedcausal_app.models.backbones import Backbone

# Without VNNI, a CPU adds products in 16 bits, which weights of eight bits would overflow.
_LARGEST_WEIGHT = 63
_LARGEST_INPUT = 127
_ZERO = 128  # inputs are unsigned


@torch.no_grad()
def input_sizes(backbone: Backbone) -> dict[nn.Module, Tensor]:
    """The root mean square of each input channel, for each linear layer that is called.

    The same few channels are large for any image, so fixed patterns serve, and no data is needed.
    """
    sizes: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        sizes[layer] = _root_mean_square(inputs[0])

    random, side = torch.Generator().manual_seed(0), backbone.preprocessing.size
    patterns = [torch.rand(1, 3, cells, cells, generator=random) for cells in (2, 6, 20, 80)]
    with ExitStack() as hooks:
        for layer in backbone.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        backbone(torch.cat([interpolate(image, side, mode="bilinear") for image in patterns]))
    return sizes


@torch.no_grad()
def quantised(layer: nn.Linear, sizes: Tensor) -> Callable[[Tensor], Tensor]:
    """The layer in int8, given the `sizes` of its input channels.

    As in SmoothQuant (Xiao et al., 2023), a large channel is scaled down and its weights up, so
    that it does not round the other channels to zero.
    """
    smoothing = (sizes / _root_mean_square(layer.weight)).sqrt()
    weight = layer.weight * smoothing
    steps = _step(weight, _LARGEST_WEIGHT)
    packed = torch.ops.onednn.qlinear_prepack((weight / steps).round().to(torch.int8), None)
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()
    return partial(_linear, smoothing, packed, steps.flatten(), bias)


def _linear(smoothing: Tensor, weight: Tensor, steps: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    x = x / smoothing
    step = _step(x, _LARGEST_INPUT)
    # The cast rounds down, so the half makes it round to the nearest.
    whole = torch.addcmul(x.new_tensor(_ZERO + 0.5), x, 1 / step, out=x).to(torch.uint8)
    zeros = steps.new_zeros(len(steps), dtype=torch.long)
    product = torch.ops.onednn.qlinear_pointwise(
        whole, 1.0, _ZERO, weight, steps, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return torch.addcmul(bias, product, step, out=product)


def _step(rows: Tensor, largest: int) -> Tensor:
    """What one integer is worth in each row."""
    size = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    return size.clamp(min=1e-12) / largest


def _root_mean_square(rows: Tensor) -> Tensor:
    return rows.reshape(-1, rows.shape[-1]).square().mean(dim=0).sqrt().clamp(min=1e-4)
