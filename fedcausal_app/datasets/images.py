"""The one image reader, shared by training and prediction."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedcausal_app.datasets.colorspace import to_srgb
from fedcausal_app.datasets.corruptions import corrupt
from fedcausal_app.datasets.records import Collage, Corrupted, Source
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.preprocessing import Preprocessing

MOST_PIXELS = 175_000_000
MOST_BYTES = 2**31  # of a file
# The formats are named because Pillow hands some others, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff"}
SUFFIXES |= {".webp", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".avif"}
# Images that we cannot read. They are listed as skipped, so that none goes missing unseen.
FOREIGN_SUFFIXES = {".heic", ".heif", ".jxl", ".dcm", ".dicom", ".nii", ".svs", ".svg", ".psd"}
FOREIGN_SUFFIXES |= {".dng", ".cr2", ".cr3", ".nef", ".arw"}


class UnreadableImageError(InputError):
    """A file cannot be read as an image. `reason` says why, without the path."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path} as an image ({reason}). Replace or remove it.")
        self.reason = reason


def read_file(path: Path) -> bytes:
    """An image file's bytes, or an `UnreadableImageError` with what the system said."""
    try:
        if not path.is_file():  # a pipe would never end
            raise UnreadableImageError(path, "no such file")
        if path.stat().st_size > MOST_BYTES:
            raise UnreadableImageError(path, f"over {MOST_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(path, error.strerror or one_line(error)) from error


def open_image(source: Source, read: Callable[[Path], bytes] = read_file) -> Image.Image:
    """The whole picture, in RGB. `read` gives the bytes of each file that it is made from."""
    if isinstance(source, Collage):
        picture, mask, background = (open_image(path, read) for path in source)
        background = ImageOps.fit(background, picture.size, Image.Resampling.LANCZOS)
        return Image.composite(picture, background, mask.convert("L").resize(picture.size))
    if isinstance(source, Corrupted):
        return corrupt(open_image(source.picture, read), source.corruption, source.severity)
    if not isinstance(source, Path):
        return Image.fromarray(source).convert("RGB")
    too_large = UnreadableImageError(source, f"over {MOST_PIXELS:,} pixels")
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(read(source)), formats=_FORMATS) as image,
        ):
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            return to_srgb(image)
    except (UnreadableImageError, MemoryError):  # a lack of memory is no fault of the file
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        is_foreign = source.suffix.lower() in FOREIGN_SUFFIXES
        reason = "convert it to PNG or TIFF" if is_foreign else "not in a known image format"
        raise UnreadableImageError(source, reason) from None
    except Exception as error:  # decoders raise nearly anything on a damaged file
        raise UnreadableImageError(source, one_line(error)) from error


def read_image(source: Source, preprocessing: Preprocessing) -> Pixels:
    """Decode, crop and resize an image, to uint8 pixels of shape (3, size, size)."""
    return to_pixels(open_image(source), preprocessing)


def prepare(image: Image.Image, preprocessing: Preprocessing) -> Pixels:
    """`read_image`, for an image that is already open."""
    return to_pixels(to_srgb(image), preprocessing)


def to_pixels(picture: Image.Image, preprocessing: Preprocessing) -> Pixels:
    """Crop and resize an RGB picture, to uint8 pixels of shape (3, size, size)."""
    return np.asarray(crop_and_resize(picture, preprocessing)).transpose(2, 0, 1)


def crop_and_resize(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """The picture as a square of `preprocessing.size` pixels."""
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    left, top, right, bottom = _box(image.size, preprocessing)
    size = preprocessing.size
    # Across and then down. Left to itself, Pillow's order and so its rounding vary by version.
    narrow = image.resize((size, image.height), resampling, box=(left, 0, right, image.height))
    return narrow.resize((size, size), resampling, box=(0, top, size, bottom))


def crop_and_resize_grey(images: Pixels, preprocessing: Preprocessing) -> Pixels:
    """`crop_and_resize` for many grey images at once, as two passes over a strip of their rows."""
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
    across = (width if preprocessing.squeeze else min(size)) * preprocessing.crop
    down = (height if preprocessing.squeeze else min(size)) * preprocessing.crop
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2
