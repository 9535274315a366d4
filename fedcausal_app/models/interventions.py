"""The ways in which real sites' images differ, as families of changes to a batch of images.

A family takes images in [0, 1], and for each of them some draws between -1 and 1 and a strength
between 0 and 1. It draws nothing itself, so one function serves training and the fixed views.
Stored models that predict from views rely on these functions and on their order.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

Strengths = Mapping[str, float]  # by family. One that is absent is not applied

DRAWS = 16  # for each image and family. The last decides whether the family is applied
_DARKEST = 0.02  # keeps the optical density of black finite


def _each(values: Tensor) -> Tensor:
    """One value for each image, in a shape that broadcasts over its pixels."""
    return values.view(-1, 1, 1, 1)


def _warp(images: Tensor, rows: list[list[Tensor]]) -> Tensor:
    """Sample each image through its 2 x 3 matrix. What lies outside is mirrored in."""
    matrices = torch.stack([torch.stack(row, dim=1) for row in rows], dim=1)
    grid = affine_grid(matrices, list(images.shape), align_corners=False)
    return grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _mirror(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    return images.flip(3)


def _rotation(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Up to 180 degrees either way, and up to 11 at half strength."""
    angle = math.pi * strength**4 * draws[:, 0]
    cos, sin = angle.cos(), angle.sin()
    return _warp(images, [[cos, -sin, 0 * cos], [sin, cos, 0 * cos]])


def _zoom(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    """From 0.55 to 1.5 times the field of view, a little stretched and off centre."""
    side = (strength * (0.5 * draws[:, 0] - 0.1)).exp()
    stretch = (0.12 * strength * draws[:, 1]).exp()
    left, top = (0.15 * strength * draws[:, 2:4]).unbind(dim=1)
    return _warp(images, [[side * stretch, 0 * side, left], [0 * side, side / stretch, top]])


def _stain(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Dyes mix the channels' optical densities, and a lamp shifts them."""
    density = -images.clamp(min=_DARKEST).log().flatten(2)
    mixing = torch.eye(3, device=images.device) + 0.3 * strength * draws[:, :9].view(-1, 3, 3)
    amount = (0.5 * strength * draws[:, 9]).exp().view(-1, 1, 1)
    lamp = 0.25 * strength * draws[:, 10:13, None]
    return (-(amount * mixing @ density + lamp)).exp().clamp(max=1).view_as(images)


def _gamma(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    """A scanner's or a camera's curve: gamma, contrast and brightness."""
    curved = images.clamp(min=1e-4) ** _each((0.6 * strength * draws[:, 0]).exp())
    mean = curved.mean(dim=(1, 2, 3), keepdim=True)
    contrast = _each((0.45 * strength * draws[:, 1]).exp())
    return (mean + contrast * (curved - mean) + _each(0.08 * strength * draws[:, 2])).clamp(0, 1)


def _blur(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Softer optics, or for one image in four, a scanner's sharpening."""
    widest = 0.018 * strength * images.shape[3]
    sigma = (widest * (0.6 + 0.4 * draws[:, 0])).clamp(min=0.1)
    reach = math.ceil(2.5 * widest)
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    kernels = (-((offsets / sigma[:, None]) ** 2) / 2).softmax(dim=1)
    # As a matrix, because ONNX has no convolution with a kernel for each image of a batch.
    blurred = images
    for side in (images.shape[3], images.shape[2]):
        pixels = torch.arange(side, device=images.device)
        taps = pixels[:, None] == (pixels + offsets[:, None, None]).clamp(0, side - 1)
        matrices = (kernels @ taps.flatten(1).to(kernels.dtype)).view(-1, 1, side, side)
        blurred = (blurred @ matrices).transpose(2, 3)
    return torch.where(_each(draws[:, 1]) > 0.5, (2 * images - blurred).clamp(0, 1), blurred)


@lru_cache(maxsize=4)
def _noise_fields(height: int, width: int, device: torch.device) -> Tensor:
    fields = np.random.RandomState(0).standard_normal((12, height * width))
    return torch.from_numpy(fields).float().to(device)


def _noise(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    height, width = images.shape[2:]
    field = draws[:, :12] @ _noise_fields(height, width, images.device) / 2  # of variance 1
    level = _each(0.04 * strength * (1 + draws[:, 12]))
    return (images + level * field.view(-1, 1, height, width)).clamp(0, 1)


def _compression(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    """JPEG, down to a quality of 25."""
    from kornia.enhance import jpeg_codec_differentiable

    quality = 95 - 35 * strength * (1 + draws[:, 0])
    return jpeg_codec_differentiable(images, quality).clamp(0, 1)


def _coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's x and y, from -1 to 1."""
    y, x = (torch.linspace(-1, 1, side, device=images.device) for side in images.shape[2:])
    return x.view(1, 1, 1, -1), y.view(1, 1, -1, 1)


def _borders(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Black or white bars at some edges, and round corners as an eyepiece or a probe leaves."""
    x, y = _coordinates(images)
    left, right, top, bottom = (_each(1 - 0.3 * strength * draws[:, side]) for side in range(4))
    radius = _each(1.5 - 0.5 * strength * draws[:, 4])
    is_inside = (x >= -left) & (x <= right) & (y >= -top) & (y <= bottom)
    fill = _each(draws[:, 5] > 0.6).to(images.dtype)
    return torch.where(is_inside & (x**2 + y**2 <= radius**2), images, fill)


def _marks(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Four callipers' crosses and a line of writing, burnt in, in white or yellow."""
    x, y = _coordinates(images)
    thin, arm = max(0.008, 1.01 / (images.shape[3] - 1)), 0.06 * strength
    is_mark = torch.zeros_like(images[:, :1], dtype=torch.bool)
    for across, down in zip(draws.T[:4], draws.T[4:8], strict=True):
        dx, dy = (x - _each(0.7 * across)).abs(), (y - _each(0.7 * down)).abs()
        is_mark = is_mark | (torch.minimum(dx, dy) < thin) & (torch.maximum(dx, dy) < arm)
    is_in_line = ((x - _each(0.6 * draws[:, 8])).abs() < 0.35 * strength) & (
        (y - _each(0.85 * draws[:, 9].sign())).abs() < 0.04
    )
    strokes = _noise_fields(96, 96, images.device)[0].view(1, 1, 96, 96)
    is_mark = is_mark | is_in_line & (interpolate(strokes, images.shape[2:]) > 0)
    blue = (draws[:, 10] > 0).to(images.dtype)
    ink = torch.stack([torch.ones_like(blue), torch.ones_like(blue), blue], dim=1)
    return torch.where(is_mark, ink[:, :, None, None], images)


class Family(NamedTuple):
    """One kind of difference between sites."""

    apply: Callable[[Tensor, Tensor, float], Tensor]
    chance: float  # that an image gets it


# In the order in which they happen to a picture: scene, optics, sensor, software.
FAMILIES = {
    "mirror": Family(_mirror, 0.5),
    "rotation": Family(_rotation, 1.0),
    "zoom": Family(_zoom, 1.0),
    "stain": Family(_stain, 0.8),
    "blur": Family(_blur, 0.5),
    "noise": Family(_noise, 0.2),
    "gamma": Family(_gamma, 0.6),
    "borders": Family(_borders, 0.2),
    "marks": Family(_marks, 0.2),
    "compression": Family(_compression, 0.2),
}


def intervene(
    images: Tensor, strengths: Strengths, draws: Tensor, always: bool = False, skips: bool = False
) -> Tensor:
    """Apply each family, by its chance or `always`. `draws` are (image, family, `DRAWS`).

    With `skips`, a family is computed only for the images that get it. That is quicker on a CPU,
    but a GPU would wait for the choice, and an image's rounding then depends on its batch.
    """
    with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
        for values, (name, family) in zip(draws.unbind(dim=1), FAMILIES.items(), strict=True):
            if strength := strengths.get(name):
                chosen = values[:, -1].abs() <= (1 if always else family.chance)
                if not skips:
                    changed = family.apply(images, values, strength)
                    images = torch.where(_each(chosen), changed, images)
                elif chosen.any():
                    changed = family.apply(images[chosen], values[chosen], strength)
                    images = images.index_put((chosen,), changed)
    return images


def intervene_at_random(images: Tensor, strengths: Strengths, random: torch.Generator) -> Tensor:
    """A fresh counterfactual of each image."""
    shape = (len(images), len(FAMILIES), DRAWS)
    draws = 2 * torch.rand(shape, generator=random, device=images.device) - 1
    return intervene(images, strengths, draws, skips=images.device.type == "cpu")
