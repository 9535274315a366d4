"""Turn a decoded 8-bit image into upright sRGB, as it would look on a white page."""

import io
from contextlib import suppress
from functools import lru_cache

from PIL import Image, ImageCms, ImageOps

_NEARLY_OPAQUE = 250


def to_srgb(image: Image.Image) -> Image.Image:
    """The image in RGB, with its EXIF rotation and colour profile applied, and laid on white."""
    image.load()
    with suppress(Exception):  # broken metadata does not make a picture unreadable
        image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    alpha = None
    if image.has_transparency_data:
        is_grey = image.mode in ("1", "L", "LA", "La")
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image, alpha = image.convert("L" if is_grey else "RGB"), image.getchannel("A")
    elif image.mode not in ("L", "RGB", "CMYK", "LAB"):
        image = image.convert("RGB")
    transform = _profile_transform(profile, image.mode) if isinstance(profile, bytes) else None
    image = transform.apply(image) if transform else image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


def alpha_is_data(image: Image.Image) -> bool:
    """Whether the band that is tagged as transparency holds a measurement, such as infrared.

    Real transparency has opaque pixels, and most of its pixels are either opaque or clear.
    """
    if image.mode not in ("RGBA", "LA"):
        return False
    counts = image.getchannel("A").histogram()
    opaque = sum(counts[_NEARLY_OPAQUE:])
    if opaque and 2 * (opaque + counts[0]) >= sum(counts):
        return False
    return image.convert("RGB").getcolors(1) is None  # else the drawing is in that band alone


@lru_cache(maxsize=16)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(source).lower():
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):  # damaged, or made for another mode
        return None
