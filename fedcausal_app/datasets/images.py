"""The one image reader, shared by training and prediction."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.storage import user_path

# The formats are named because Pillow hands some others, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
_SUFFIXES |= {".ppm", ".pgm", ".pbm"}


class UnreadableImageError(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path} as an image ({reason}). Replace or remove it.")
        self.reason = reason


def entries(folder: Path) -> list[Path]:
    """A folder's content in a fixed order, without hidden files and archive litter."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise InputError(
            f"Cannot open the folder {folder}: {error.strerror}. Check the path."
        ) from None
    return [folder / name for name in names if not name.startswith(".") and name != "__MACOSX"]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def find_images(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image at any depth. Links are followed, unless they lead in a circle."""
    real = folder.resolve()
    if real in ancestors:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from find_images(entry, ancestors | {real})
        elif is_image(entry):
            yield entry


def expand_folders(paths: Iterable[Path]) -> list[Path]:
    """The given files, and the images in the given folders."""
    images = []
    for given in paths:
        path = user_path(given)
        if not path.exists():
            raise InputError(f"There is no file or folder {path}. Check the path.")
        found = list(find_images(path)) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} has no images. Give a folder of {', '.join(_FORMATS)} files.")
        images += found
    return images


def read_image(path: Path, preprocessing: Preprocessing) -> Pixels:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            return prepare(image, preprocessing)
    except UnidentifiedImageError:
        raise UnreadableImageError(path, "not in a known image format") from None
    except Exception as error:  # decoders raise nearly anything on a damaged file
        raise UnreadableImageError(path, one_line(error)) from error


def prepare(image: Image.Image, preprocessing: Preprocessing) -> Pixels:
    """The central square of an image, as (3, size, size) pixels."""
    return np.asarray(crop_and_resize(_as_seen(image), preprocessing)).transpose(2, 0, 1)


def crop_and_resize(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    width, height = image.size
    sides = image.size if preprocessing.squeeze else [min(image.size)] * 2
    across, down = (side * preprocessing.crop for side in sides)
    box = ((width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2)
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    return image.resize((preprocessing.size,) * 2, resampling, box=box)


def _as_seen(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, on a white page."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float64))
        white = max(1.0, values.max()) if image.mode == "F" else max(65535.0, values.max())
        image = Image.fromarray(np.rint(values.clip(0) * 255 / white).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image.convert("RGB")
