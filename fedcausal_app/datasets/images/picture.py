"""What a decoder finds in a file: an 8-bit or a deep image, and what is lost of it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fedcausal_app.common.names import with_example
from fedcausal_app.common.preprocessing import LONGEST_CROPPED, Preprocessing
from fedcausal_app.common.windows import Window
from fedcausal_app.errors import InputError

MOST_PIXELS = 175_000_000
LOCALIZER = "a localizer or another file that only accompanies a scan"
CT_WINDOW = (-1000.0, 1000.0)  # Hounsfield units, from air to dense bone
TOO_LARGE = f"over {MOST_PIXELS:,} pixels"
# Scanners often store 8 or 12 bits in 16. Read as 16, those would be black.
_WHITES = (255, 4095, 65535)
_OUTLIER_SHARE, _FEWEST_OUTLIERS = 0.001, 3  # of an image's values, such as hot pixels


@dataclass(frozen=True)
class Deep:
    """A high-bit-depth image, as (height, width) or (height, width, 3). NaN values are black."""

    values: NDArray[Any]
    is_inverted: bool = False  # the lowest value is white
    alpha: NDArray[np.uint8] | None = None
    orientation: int = 1  # as in EXIF
    profile: bytes | None = None
    windowed: NDArray[np.float32] | None = None  # from 0 to 1, under the file's own window
    is_hounsfield: bool = False

    @classmethod
    def of(cls, image: Image.Image, bands: NDArray[Any] | None = None) -> Self:
        """One of Pillow's deep grey images, or its metadata with `bands` that it cannot hold."""
        is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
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
        """Its darkest and brightest value, but for a few outliers."""
        values = self.values[np.isfinite(self.values)]
        if not values.size:
            return 0.0, 0.0
        skip = min(max(int(values.size * _OUTLIER_SHARE), _FEWEST_OUTLIERS), values.size // 16)
        values.partition([skip, -1 - skip])
        return float(values[skip]), float(values[-1 - skip])

    def window_by_depth(self, with_outliers: bool) -> Window:
        """The window of its likely bit depth, for an image that shares a scale with no other."""
        finite = self.values[np.isfinite(self.values)].astype(np.float32)
        low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
        if low < -0.1 * high:  # signed, as in CT: no level is black but the lowest
            return low, high
        high = high if with_outliers else self.limits[1]
        is_float = self.values.dtype.kind == "f"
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

    def to_image(self, window: Window) -> Image.Image:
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


class Remark(StrEnum):
    """Something that the user should hear about an image. The cache stores them in this order."""

    PAGES = (
        "have further pages, and only the first is read. If the pages are channels, save them as "
        "the colours of one page. If they are slices, set task=cases."
    )
    FRAMES = (
        "have several frames, and only the middle one is read. Export the frames that you want as "
        "images, or set task=cases to read them all."
    )
    BANDS = (
        "have a further band that is no transparency (alpha), such as infrared. It is left out, "
        "so save the three bands that matter as red, green and blue."
    )
    FLATTENED = (
        "are flattened to almost one shade by the window. Set window=LOW,HIGH to the values that "
        "matter, or export all images on one scale."
    )
    TWO_TONE = "have only one or two colours, as masks do. If they are masks, move them out."
    LONG = f"are over {LONGEST_CROPPED:g} times as long as they are wide"
    CT = (
        "are CT slices, and are shown from {:g} to {:g} Hounsfield units at every site. For soft "
        "tissue, set window=-160,240.".format(*CT_WINDOW)
    )


class Picture(NamedTuple):
    """One frame of a file. An 8-bit image is already upright and in sRGB."""

    image: Image.Image | Deep
    remarks: tuple[Remark, ...] = ()
    ids: tuple[str, ...] = ()  # hashes of a DICOM file's patient, study and series, or blanks
    is_reversed: bool = False  # a DICOM file's presentation shape swaps its black and white
    digest: str = ""  # of a whole case, if this picture stands for one


class Part(NamedTuple):
    """One of the images in a file, not yet decoded."""

    name: str  # within the file, such as "slice 12". Empty for its only image
    load: Callable[[], Picture]
    cell: tuple[int, int] | None = None  # a tile's column and row in its slide
    thumbnail: Callable[[], Image.Image] | None = None  # where that is quicker than `load`


class DecodingError(Exception):
    """A file holds no picture that we can read. The text quotes nothing from the file."""


def needs_extra(module: str) -> Any:
    """Import a library that reads volumes, slides or feature files."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise InputError(
            "Volumes, slides and feature files need more packages. "
            "Run: pip install nibabel openslide-python openslide-bin h5py"
        ) from None


def check_size(width: int, height: int) -> None:
    """Refuse an image that is too large, before it is decoded."""
    if width * height > MOST_PIXELS:
        raise DecodingError(TOO_LARGE)


@dataclass
class Remarks:
    """Counts the remarks on some images, and keeps an example of each."""

    images: int = 0
    counts: Counter[Remark] = field(default_factory=Counter)
    examples: dict[Remark, str] = field(default_factory=dict)

    def add(self, name: str, remarks: Iterable[Remark]) -> None:
        """Count one more image."""
        self.images += 1
        for remark in set(remarks):
            self.counts[remark] += 1
            self.examples.setdefault(remark, name)

    def warnings(self, whose: str, preprocessing: Preprocessing) -> Iterator[str]:
        """What is lost. `whose` follows the word "images"."""
        for remark in filter(self.counts.get, Remark):
            is_usual = remark == Remark.TWO_TONE and self.counts[remark] > 0.8 * self.images
            if remark not in (Remark.LONG, Remark.CT) and not is_usual:
                yield self._say(remark, whose)
        if self.counts[Remark.LONG] and not preprocessing.geometry(is_long=True)[0]:
            fix = "fit=squeeze or fit=pad keeps the whole picture."
            yield self._say(Remark.LONG, whose, f", and the crop cuts off their ends. {fix}")

    def notes(self, whose: str, preprocessing: Preprocessing) -> Iterator[str]:
        """What was done so that nothing is lost."""
        if self.counts[Remark.CT]:
            yield self._say(Remark.CT, whose)
        if self.counts[Remark.LONG] and preprocessing.fit == "auto" and not preprocessing.squeeze:
            text = ", so they are squeezed, not cropped. 'fit' changes that."
            yield self._say(Remark.LONG, whose, text)

    def _say(self, remark: Remark, whose: str, ending: str = "") -> str:
        some = f"{self.counts[remark]:,} of the {self.images:,} images {whose}"
        return with_example(f"{some} {remark}{ending}", self.examples[remark])
