"""Find the `Preprocessing` that does what one of transformers' image processors does.

Their configurations do not say all: some processors swap channels, normalise twice or crop by
rules of their own. So we measure what a processor does to known pictures, and check the result.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets.images.resize import to_pixels

Process = Callable[[Image.Image], NDArray[np.float64]]  # gives (3, size, size)
# The mean gap in brightness, from 0 to 1. Resizing libraries differ by about a fifth of this.
_TOLERANCE = 0.02


class UnmatchedProcessorError(Exception):
    """The processor does something that `Preprocessing` cannot. The message says what."""


def measured_preprocessing(processor: Any) -> Preprocessing:
    """What the processor does. Raises `UnmatchedProcessorError` if we cannot do the same."""

    def process(picture: Image.Image) -> NDArray[np.float64]:
        output = processor(picture, return_tensors="pt")["pixel_values"][0].double().numpy()
        if output.ndim != 3 or output.shape[0] != 3 or output.shape[1] != output.shape[2]:
            raise UnmatchedProcessorError("does not make one square picture of each image")
        return np.asarray(output)

    resampling = Image.Resampling(processor.to_dict().get("resample", Image.Resampling.BILINEAR))
    measured = _measure_colours(process, resampling.name.lower())
    measured = _measure_crop(process, measured)
    for picture in _test_pictures(measured.size):
        gap = np.abs(
            to_pixels(picture, measured) / 255 - _as_rgb(process(picture), measured)
        ).mean()
        if not gap < _TOLERANCE:
            raise UnmatchedProcessorError("does more than resize, crop and normalise")
    return measured


def _measure_colours(process: Process, interpolation: str) -> Preprocessing:
    outputs = [process(Image.new("RGB", (96, 64), name)) for name in ("black", "white", "red")]
    size = outputs[0].shape[-1]
    black, white, red = (output[:, size // 2, size // 2] for output in outputs)
    if not (white > black).all():
        raise UnmatchedProcessorError("does not keep an image's colours")
    std = 1 / (white - black)
    return Preprocessing(
        size,
        interpolation=interpolation,
        mean=tuple((0.0 - black * std).round(6).tolist()),
        std=tuple(std.round(6).tolist()),
        bgr=bool((red - black).argmax() == 2),
    )


def _measure_crop(process: Process, measured: Preprocessing) -> Preprocessing:
    """From a picture twice as wide as high, whose red rises across it and whose green downward."""
    size = measured.size
    rising = Image.linear_gradient("L").resize((1024, 1024))
    ramps = Image.merge("RGB", [rising.transpose(Image.Transpose.TRANSPOSE), rising, rising])
    red, green, _ = _as_rgb(process(ramps.resize((2048, 1024))), measured)
    positions = np.arange(size) / size * 256 / 255  # a whole ramp passes through 256 levels
    across = np.polyfit(positions, red.mean(axis=0), 1)[0]
    down = np.polyfit(positions, green.mean(axis=1), 1)[0]
    # A processor resizes to a whole number of pixels before it crops.
    resized = max(round(size / down), size) if down < 0.99 else size
    return replace(measured, crop=size / resized, squeeze=bool(across > 0.75 * down))


def _as_rgb(output: NDArray[np.float64], measured: Preprocessing) -> NDArray[np.float64]:
    """A processor's output as red, green and blue from 0 to 1."""
    plain = output * np.reshape(measured.std, (3, 1, 1)) + np.reshape(measured.mean, (3, 1, 1))
    return np.asarray(plain[::-1] if measured.bgr else plain)


def _test_pictures(size: int) -> list[Image.Image]:
    """Smooth blotches, wide and tall, on which a shift of half a pixel hardly shows."""
    cells = min(max(size // 16, 2), 8)
    colours = np.random.default_rng(0).integers(0, 256, (cells, cells, 3), dtype=np.uint8)
    shapes = [(3 * size, 2 * size), (2 * size, 3 * size)]
    return [Image.fromarray(colours).resize(shape, Image.Resampling.BICUBIC) for shape in shapes]
