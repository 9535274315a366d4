"""FedUni's counterfactual generator, Conv(AdaIN_noise(Conv(x))) (Eq. 35), in two forms.

A counterfactual keeps an image's shapes and changes its colours and textures.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, instance_norm, layer_norm, leaky_relu, pad

HIDDEN = 8
NOISE = 0.1
# How far learning can move a kernel, scale or shift, in standard deviations of its random draw.
REACH = 0.5


class Intervention(NamedTuple):
    """The random draws that make one counterfactual of each image in a batch."""

    encode: Tensor
    encode_reach: Tensor  # uniform; every other draw is normal
    noise: Tensor
    scale: Tensor
    shift: Tensor
    decode: Tensor
    decode_reach: Tensor


def _normal(like: Tensor, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=random, device=like.device, dtype=like.dtype)


class PerImageGenerator(nn.Module):
    """A generator that draws each image's kernels and style at random, around learnt means.

    `texture` is the chance that a kernel is 3x3 and so alters edges. Otherwise it is 1x1, and only
    mixes colours.
    """

    def __init__(self, texture: float) -> None:
        super().__init__()
        self.texture = texture
        self.encode = nn.Parameter(torch.zeros(HIDDEN, 3, 3, 3))
        self.scale = nn.Parameter(torch.zeros(HIDDEN, 1, 1))
        self.shift = nn.Parameter(torch.zeros(HIDDEN, 1, 1))
        self.decode = nn.Parameter(torch.zeros(3, HIDDEN, 3, 3))

    def forward(self, images: Tensor, random: torch.Generator) -> Tensor:
        """One counterfactual of each image, with draws from `random`."""

        def normal(*shape: int) -> Tensor:
            return _normal(images, (len(images), *shape), random)

        def uniform() -> Tensor:
            return torch.rand(len(images), generator=random, device=images.device)

        draws = Intervention(
            normal(*self.encode.shape),
            uniform(),
            normal(HIDDEN, *images.shape[2:]),
            normal(*self.scale.shape),
            normal(*self.shift.shape),
            normal(*self.decode.shape),
            uniform(),
        )
        return self.intervene(images, draws)

    def intervene(self, images: Tensor, draws: Intervention) -> Tensor:
        """Make one counterfactual of each image from the given random draws."""
        hidden = self._convolve(images, self.encode, draws.encode, draws.encode_reach)
        hidden = instance_norm(hidden) + NOISE * draws.noise
        scale = REACH * (self.scale.tanh() + draws.scale)
        shift = REACH * (self.shift.tanh() + draws.shift)
        hidden = leaky_relu(hidden * (1 + scale) + shift, 0.2)
        output = self._convolve(hidden, self.decode, draws.decode, draws.decode_reach)
        # With the image's own brightness and contrast, Eq. 5 cannot be won by fading to black.
        mean = images.mean(dim=(1, 2, 3), keepdim=True)
        spread = (images - mean).square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
        return layer_norm(output, output.shape[1:]) * spread + mean

    def _convolve(self, images: Tensor, centre: Tensor, draw: Tensor, reach: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        if not self.texture:  # only the central taps count, and a product is much quicker
            mixing = (REACH * centre[..., 1, 1].tanh() + draw[..., 1, 1]) / math.sqrt(channels)
            return (mixing @ images.flatten(2)).view(count, -1, height, width)
        is_wide = (reach < self.texture).view(-1, 1, 1, 1, 1)
        taps = torch.where(is_wide, 1.0, pad(images.new_ones(1, 1), [1] * 4))
        kernels = (REACH * centre.tanh() + draw) * taps
        kernels = kernels / (channels * taps.sum(dim=(3, 4), keepdim=True)).sqrt()
        # One group for each image gives each image its own kernels.
        padded = pad(images, [1] * 4, mode="reflect")
        if torch.compiler.is_exporting():  # where the number of groups cannot follow the batch
            shifted = [
                padded[..., y : y + height, x : x + width] for y in range(3) for x in range(3)
            ]
            windows = torch.stack(shifted, dim=2).flatten(1, 2).flatten(2)
            return (kernels.flatten(2) @ windows).view(count, -1, height, width)
        padded = padded.flatten(0, 1).unsqueeze(0)
        return conv2d(padded, kernels.flatten(0, 1), groups=count).view(count, -1, height, width)


class PrintedGenerator(nn.Module):
    """The generator as the paper prints it, with ordinary learnt kernels.

    It gives all images one style, and its output fades under the loss of Eq. 5.
    """

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Conv2d(3, HIDDEN, 3, padding=1, padding_mode="reflect")
        self.scale = nn.Parameter(torch.ones(HIDDEN, 1, 1))
        self.shift = nn.Parameter(torch.zeros(HIDDEN, 1, 1))
        self.decode = nn.Conv2d(HIDDEN, 3, 3, padding=1, padding_mode="reflect")

    def forward(self, images: Tensor, random: torch.Generator) -> Tensor:
        """One counterfactual of each image, with noise from `random`."""
        hidden = instance_norm(self.encode(images))
        hidden = hidden + NOISE * _normal(hidden, hidden.shape, random)
        output: Tensor = self.decode(hidden * self.scale + self.shift)
        return output
