"""Images with more than 8 bits a value, and how a window turns them into 8-bit pictures."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fedcausal_app.common.windows import Window

_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0
# Scanners often store 8 or 12 bits in 16. Read as 16, those would be black.
_WHITES = (255, 4095, 65535)
_STRAY_SHARE, _FEWEST_STRAYS = 0.001, 3  # of an image's values, such as hot pixels


@dataclass(frozen=True)
class Deep:
    """An image's values as (height, width) or (height, width, 3). One that is NaN is black."""

    values: NDArray[Any]
    is_inverted: bool = False  # the lowest value is white
    alpha: NDArray[np.uint8] | None = None
    orientation: int = 1  # as in EXIF
    profile: bytes | None = None
    viewed: NDArray[np.float32] | None = None  # from 0 to 1, under the file's own window

    @classmethod
    def of(cls, image: Image.Image, bands: NDArray[Any] | None = None) -> Self:
        """One of Pillow's deep grey images, or its metadata with `bands` that it cannot hold."""
        is_inverted = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO
        values, alpha, orientation = np.asarray(image) if bands is None else bands, None, 1
        with suppress(Exception):  # broken metadata does not make a picture unreadable
            orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
        if values.ndim == 3 and values.shape[2] in (2, 4):
            alpha = (values[..., -1] >> 8).astype(np.uint8)
            values = values[..., :3] if values.shape[2] == 4 else values[..., 0]
        elif isinstance(clear := image.info.get("transparency"), int):
            alpha = (values != clear).astype(np.uint8) * 255
        return cls(values, is_inverted, alpha, orientation, image.info.get("icc_profile"))

    @cached_property
    def limits(self) -> Window:
        """Its darkest and brightest value, but for a few stray pixels."""
        values = self.values[np.isfinite(self.values)]
        if not values.size:
            return 0.0, 0.0
        strays = min(max(int(values.size * _STRAY_SHARE), _FEWEST_STRAYS), values.size // 16)
        values.partition([strays, -1 - strays])
        return float(values[strays]), float(values[-1 - strays])

    def window_by_depth(self, with_strays: bool) -> Window:
        """The window of its likely bit depth, for an image that shares a scale with no other."""
        finite = self.values[np.isfinite(self.values)].astype(np.float32)
        low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
        if low < -0.1 * high:  # signed, as in CT: no level is black but the lowest
            return low, high
        high, is_float = high if with_strays else self.limits[1], self.values.dtype.kind == "f"
        if is_float and high < 32:  # resampling leaves unit floats a little above 1
            return 0, 1 if high < 1.5 else high
        slack = 1.1 if is_float else 1
        return 0, next((level for level in _WHITES if high <= level * slack), high)

    def is_flattened_by(self, window: Window) -> bool:
        """Whether the window leaves next to nothing of the differences between its values."""
        low, high = self.limits
        darkest, brightest = np.clip(self.limits, *window)
        levels = 255 * (brightest - darkest) / (window[1] - window[0])
        return bool(high > low and levels < 2)

    def shown(self, window: Window) -> Image.Image:
        """The 8-bit picture, which still carries the orientation and the colour profile."""
        black, white = window
        levels = (self.values.astype(np.float32) - black) / (white - black)
        levels = np.nan_to_num(1 - levels if self.is_inverted else levels).clip(0, 1)
        image = Image.fromarray(np.rint(levels * 255).astype(np.uint8))
        if self.alpha is not None:
            image.putalpha(Image.fromarray(self.alpha))
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        image.info["icc_profile"] = self.profile
        return image
