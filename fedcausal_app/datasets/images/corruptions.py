"""Corruptions of 32 px images, made here for those who lack CIFAR-C.

They are of the kinds that Hendrycks and Dietterich (ICLR 2019) named, but are not their images.
Raise the image cache's reader version when one changes.
"""

import hashlib
import io
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedcausal_app.common.seeds import derive_rng

Colours = NDArray[np.float64]  # (height, width, 3), from 0 to 1
Random = np.random.Generator


def _picture(x: Colours) -> Image.Image:
    return Image.fromarray(np.rint(255 * x.clip(0, 1)).astype(np.uint8))


def _impulse_noise(x: Colours, level: float, rng: Random) -> Colours:
    return np.where(rng.random(x.shape) < 0.07 * level, rng.integers(2, size=x.shape), x)


def _gaussian_blur(x: Colours, level: float, rng: Random) -> Colours:
    from scipy.ndimage import gaussian_filter

    return np.asarray(gaussian_filter(x, 0.25 + 0.75 * level, axes=(0, 1)))


def _motion_blur(x: Colours, level: float, rng: Random) -> Colours:
    from scipy.ndimage import shift

    angle, steps = rng.uniform(0, np.pi), np.linspace(-2.5, 2.5, 7) * level
    moves = np.outer(steps, [np.sin(angle), np.cos(angle), 0])
    return np.asarray(np.mean([shift(x, move, order=1, mode="nearest") for move in moves], axis=0))


def _scale_spread(x: Colours, axes: int | tuple[int, ...], factor: float) -> Colours:
    mean = x.mean(axis=axes, keepdims=True)
    return np.asarray(mean + factor * (x - mean))


def _pixelate(x: Colours, level: float, rng: Random) -> Colours:
    picture = _picture(x)
    width, height = (max(round(side * (1 - 0.35 * level)), 1) for side in picture.size)
    small = picture.resize((width, height), Image.Resampling.BOX)
    return np.asarray(small.resize(picture.size, Image.Resampling.BOX), np.float64) / 255


def _jpeg(x: Colours, level: float, rng: Random) -> Colours:
    _picture(x).save(file := io.BytesIO(), "JPEG", quality=round(90 - 50 * level))
    return np.asarray(Image.open(file), np.float64) / 255


# `level` runs from 0.2 to 1.
CORRUPTIONS: dict[str, Callable[[Colours, float, Random], Colours]] = {
    "gaussian_noise": lambda x, level, rng: x + rng.normal(0, 0.025 + 0.075 * level, x.shape),
    "shot_noise": lambda x, level, rng: rng.poisson(x * 50 / level**1.5) * level**1.5 / 50,
    "impulse_noise": _impulse_noise,
    "gaussian_blur": _gaussian_blur,
    "motion_blur": _motion_blur,
    "brightness": lambda x, level, rng: x + 0.3 * level,
    "contrast": lambda x, level, rng: _scale_spread(x, (0, 1), 0.15**level),
    "saturate": lambda x, level, rng: _scale_spread(x, 2, 1 + 4 * level),
    "pixelate": _pixelate,
    "jpeg_compression": _jpeg,
}


def corrupt(picture: Image.Image, corruption: str, severity: int) -> Image.Image:
    """Apply one of `CORRUPTIONS` at a severity from 1 to 5.

    The picture's own pixels seed the noise, so that every run tests on the same images.
    """
    rng = derive_rng(severity, corruption, hashlib.sha256(picture.tobytes()).hexdigest())
    return _picture(CORRUPTIONS[corruption](np.asarray(picture) / 255, severity / 5, rng))
