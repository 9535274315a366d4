"""Augmentation of a whole batch, on its device."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from fedcausal_app.models.interventions import intervene_at_random
from fedcausal_app.settings.families import NONE
from fedcausal_app.settings.schema import ModelSettings

# Smaller images are mostly digits and glyphs, which a mirror turns into something else.
PHOTOGRAPH_SIZE = 64
SMALLEST_AREA = 0.7
WIDEST_ASPECT = 4 / 3
JITTER, GREY_SHARE = 0.4, 0.1  # as in the usual recipe for PACS


def augmented(images: Tensor, settings: ModelSettings, random: torch.Generator) -> Tensor:
    """The batch as the setting `augment` changes it."""
    if settings.frozen or settings.augment == "none":
        return images
    if settings.augment == "interventions" or (settings.augment == "auto" and settings.strengths):
        return intervene_at_random(images, settings.strengths, random)
    is_ruled_out = settings.interventions == (NONE,)  # perhaps because a mirror would harm
    if settings.augment == "auto" and (is_ruled_out or images.shape[-1] < PHOTOGRAPH_SIZE):
        return images
    crops, mirrors = not settings.preserves("zoom"), not settings.preserves("mirror")
    images = crop_and_mirror(images, random, crops, mirrors)
    return jitter_colours(images, random) if settings.augment == "jitter" else images


def jitter_colours(images: Tensor, random: torch.Generator) -> Tensor:
    """Change each image's brightness, contrast, saturation and hue, and make some grey."""
    from kornia.color import rgb_to_yuv, yuv_to_rgb

    draws = torch.rand(5, len(images), 1, 1, generator=random, device=images.device)
    brightness, contrast, saturation = 1 + JITTER * (2 * draws[:3] - 1)
    saturation = saturation * (draws[3] >= GREY_SHARE)
    # A turn of the chroma changes the hue, several times faster than a way through HSV.
    turn = 2 * math.pi * JITTER * (2 * draws[4] - 1)
    cos, sin = saturation * turn.cos(), saturation * turn.sin()
    y, u, v = rgb_to_yuv(images).unbind(dim=1)
    grey = y.mean(dim=(1, 2), keepdim=True)
    changed = torch.stack([y - grey, cos * u - sin * v, sin * u + cos * v], dim=1)
    changed = contrast[:, None] * yuv_to_rgb(changed) + grey[:, None]
    return torch.clamp(brightness[:, None] * changed, 0, 1)


def crop_and_mirror(
    images: Tensor, random: torch.Generator, crops: bool = True, mirrors: bool = True
) -> Tensor:
    """A random resized crop of each image, mirrored half of the time. Colours stay as they are."""
    area, aspect, mirror, left, top = torch.rand(
        5, len(images), generator=random, device=images.device
    )
    area = SMALLEST_AREA + (1 - SMALLEST_AREA) * area
    aspect = ((2 * aspect - 1) * math.log(WIDEST_ASPECT)).exp()
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    if not crops:
        width = height = torch.ones_like(width)

    transform = images.new_zeros(len(images), 2, 3)
    transform[:, 0, 0] = torch.where(mirror < 0.5 * mirrors, -width, width)
    transform[:, 1, 1] = height
    transform[:, 0, 2] = (1 - width) * (2 * left - 1)
    transform[:, 1, 2] = (1 - height) * (2 * top - 1)
    grid = affine_grid(transform, list(images.shape), align_corners=False)
    return grid_sample(images, grid, padding_mode="reflection", align_corners=False)
