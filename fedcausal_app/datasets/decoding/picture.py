"""`Picture`: what a decoder found in a file."""

from enum import StrEnum
from typing import NamedTuple

from PIL import Image

from fedcausal_app.datasets.decoding.deep import Deep

MOST_PIXELS = 175_000_000
TOO_LARGE = f"over {MOST_PIXELS:,} pixels"


class Remark(StrEnum):
    """Something that the user should hear about an image. `remarks.py` has the words."""

    PAGES = "pages"
    FRAMES = "frames"
    BANDS = "bands"
    FLATTENED = "flattened"
    TWO_TONE = "two-tone"
    LONG = "long"


class Picture(NamedTuple):
    """One frame of a file. An 8-bit image is already upright and in sRGB."""

    image: Image.Image | Deep
    remarks: tuple[Remark, ...] = ()
    patient: str = ""  # a hash of a DICOM file's patient id


class DecodingError(Exception):
    """A file holds no picture that we can read. The text quotes nothing from the file."""


def check_size(width: int, height: int) -> None:
    """Refuse an image that is too large, before it is decoded."""
    if width * height > MOST_PIXELS:
        raise DecodingError(TOO_LARGE)
