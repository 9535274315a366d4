"""Standard augmentation for photographs, on a whole batch and on its device."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

# Smaller images are mostly digits and glyphs, which a mirror turns into something else.
PHOTOGRAPH_SIZE = 64
SMALLEST_AREA = 0.7
WIDEST_ASPECT = 4 / 3


def crop_and_mirror(images: Tensor, random: torch.Generator) -> Tensor:
    """A random resized crop of each image, mirrored half of the time. Colours stay as they are."""
    area, aspect, mirror, left, top = torch.rand(
        5, len(images), generator=random, device=images.device
    )
    area = SMALLEST_AREA + (1 - SMALLEST_AREA) * area
    aspect = ((2 * aspect - 1) * math.log(WIDEST_ASPECT)).exp()
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)

    transform = images.new_zeros(len(images), 2, 3)
    transform[:, 0, 0] = torch.where(mirror < 0.5, -width, width)
    transform[:, 1, 1] = height
    transform[:, 0, 2] = (1 - width) * (2 * left - 1)
    transform[:, 1, 2] = (1 - height) * (2 * top - 1)
    grid = affine_grid(transform, list(images.shape), align_corners=False)
    return grid_sample(images, grid, padding_mode="reflection", align_corners=False)
