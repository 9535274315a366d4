"""The image reader's crop and resize in tensor operations, so that an exported model holds it.

It gives the very bytes that Pillow gives, which rounds its weights to 22 bits and each pass to 8.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fedcausal_app.common.preprocessing import LONGEST_CROPPED, Preprocessing

_ONE = 2.0**22


def _bicubic(x: Tensor) -> Tensor:
    far = torch.where(x < 2, -0.5 * (((x - 5) * x + 8) * x - 4), 0 * x)
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)


FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: (1 - x).clamp(min=0),
    "bicubic": _bicubic,
}


def crop_and_resize(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """From (image, height, width, 3) bytes to (image, 3, size, size) whole numbers."""
    rows, columns = (torch.arange(side).double() for side in images.shape[1:3])
    shorter = torch.minimum(rows[-1], columns[-1]) + 1
    longer = torch.maximum(rows[-1], columns[-1]) + 1
    is_long, size = longer > LONGEST_CROPPED * shorter, preprocessing.size

    def kept_of(side: Tensor, if_long: bool) -> Tensor:
        squeeze, crop = preprocessing.geometry(if_long)
        return (side if squeeze else shorter) * torch.tensor(crop, dtype=torch.float64)

    def resize_last(values: Tensor, positions: Tensor) -> Tensor:
        side = positions[-1] + 1
        kept = torch.where(is_long, kept_of(side, True), kept_of(side, False))
        start, end = ((side - kept) / 2).float(), ((side + kept) / 2).float()
        filled = torch.full_like(side, size)
        if preprocessing.fit == "pad":
            filled = (side * size / longer).floor().clamp(min=1)
        places = torch.arange(size).double() - ((size - filled) / 2).floor()
        is_inside = (places >= 0) & (places < filled)
        scale = (end - start).double() / filled
        centres = start.double() + (places * is_inside + 0.5) * scale
        distances = ((positions[:, None] + 0.5 - centres) / scale.clamp(min=1)).abs()
        weights = FILTERS[preprocessing.interpolation](distances)
        weights = (weights / weights.sum(dim=0) * _ONE + 0.5).floor() * is_inside
        return ((values @ weights) / _ONE + 0.5).floor().clamp(0, 255)

    narrow = resize_last(images.permute(0, 3, 1, 2).double(), columns)
    return resize_last(narrow.transpose(2, 3), rows).transpose(2, 3).float()
