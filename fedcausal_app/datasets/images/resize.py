"""Make a picture square, at the size that a backbone takes."""

import numpy as np
from PIL import Image

from fedcausal_app.common.preprocessing import LONGEST_CROPPED, Preprocessing
from fedcausal_app.datasets.types import Pixels


def is_long(size: tuple[int, int]) -> bool:
    """Whether a central square would lose much of a picture of this size."""
    return max(size) > LONGEST_CROPPED * min(size)


def to_pixels(image: Image.Image, preprocessing: Preprocessing) -> Pixels:
    """Crop and resize an RGB picture, to uint8 pixels of shape (3, size, size)."""
    size, resampling = preprocessing.size, Image.Resampling[preprocessing.interpolation.upper()]
    if preprocessing.fit == "pad":  # the whole picture, in the middle of a black square
        width, height = (max(side * size // max(image.size), 1) for side in image.size)
        left, top, right, bottom = 0.0, 0.0, float(image.width), float(image.height)
    else:
        width = height = size
        left, top, right, bottom = _box(image.size, preprocessing)
    # Across and then down. Left to itself, Pillow's order and so its rounding vary by version.
    image = image.resize((width, image.height), resampling, box=(left, 0, right, image.height))
    image = image.resize((width, height), resampling, box=(0, top, width, bottom))
    square = Image.new(image.mode, (size, size))
    square.paste(image, ((size - width) // 2, (size - height) // 2))
    return np.asarray(square).transpose(2, 0, 1)


def crop_and_resize_grey(images: Pixels, preprocessing: Preprocessing) -> Pixels:
    """Crop and resize many grey images as `to_pixels` would, in two passes over all their rows."""
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    left, top, right, bottom = _box((images.shape[2], images.shape[1]), preprocessing)
    for start, end in ((left, right), (top, bottom)):
        rows = images.reshape(-1, images.shape[2])
        box = (start, 0, end, len(rows))
        strip = Image.fromarray(rows).resize((preprocessing.size, len(rows)), resampling, box=box)
        images = np.asarray(strip).reshape(len(images), -1, preprocessing.size).transpose(0, 2, 1)
    return images


def _box(size: tuple[int, int], preprocessing: Preprocessing) -> tuple[float, float, float, float]:
    width, height = size
    squeeze, crop = preprocessing.geometry(is_long(size))
    across = (width if squeeze else min(size)) * crop
    down = (height if squeeze else min(size)) * crop
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2
