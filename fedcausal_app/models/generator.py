"""FedUni's counterfactual generator, Conv(AdaIN_noise(Conv(x))) (Eq. 35), in two forms.

A counterfactual keeps an image's shapes and changes its colours and textures.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, instance_norm, layer_norm, leaky_relu, pad

HIDDEN = 8
NOISE = 0.1
# How far learning can move a kernel, scale or shift, in standard deviations of its random draw.
REACH = 0.5


def _normal(like: Tensor, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=random, device=like.device, dtype=like.dtype)


def _normalise_with_noise(hidden: Tensor, random: torch.Generator) -> Tensor:
    return instance_norm(hidden) + NOISE * _normal(hidden, hidden.shape, random)


class PerImageGenerator(nn.Module):
    """Draws fresh kernels and a fresh style for every image, around learnt centres.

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
        hidden = _normalise_with_noise(self._convolve(images, self.encode, random), random)
        scale, shift = (
            REACH * (centre.tanh() + _normal(images, (len(images), *centre.shape), random))
            for centre in (self.scale, self.shift)
        )
        output = self._convolve(leaky_relu(hidden * (1 + scale) + shift, 0.2), self.decode, random)
        # With the image's own brightness and contrast, Eq. 5 cannot be won by fading to black.
        spread, mean = torch.std_mean(images, dim=(1, 2, 3), correction=0, keepdim=True)
        return layer_norm(output, output.shape[1:]) * spread + mean

    def _convolve(self, images: Tensor, centre: Tensor, random: torch.Generator) -> Tensor:
        count, channels, height, width = images.shape
        kernels = REACH * centre.tanh() + _normal(images, (count, *centre.shape), random)
        is_wide = torch.rand(count, generator=random, device=images.device) < self.texture
        taps = torch.where(is_wide.view(-1, 1, 1, 1, 1), 1.0, pad(images.new_ones(1, 1), [1] * 4))
        kernels = kernels * taps / (channels * taps.sum(dim=(3, 4), keepdim=True)).sqrt()
        # One group for each image gives each image its own kernels.
        padded = pad(images, [1] * 4, mode="reflect").flatten(0, 1).unsqueeze(0)
        return conv2d(padded, kernels.flatten(0, 1), groups=count).view(count, -1, height, width)


class PrintedGenerator(nn.Module):
    """The paper's form, with ordinary learnt kernels. It has one style, and fades under Eq. 5."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Conv2d(3, HIDDEN, 3, padding=1, padding_mode="reflect")
        self.scale = nn.Parameter(torch.ones(HIDDEN, 1, 1))
        self.shift = nn.Parameter(torch.zeros(HIDDEN, 1, 1))
        self.decode = nn.Conv2d(HIDDEN, 3, 3, padding=1, padding_mode="reflect")

    def forward(self, images: Tensor, random: torch.Generator) -> Tensor:
        hidden = _normalise_with_noise(self.encode(images), random)
        output: Tensor = self.decode(hidden * self.scale + self.shift)
        return output
