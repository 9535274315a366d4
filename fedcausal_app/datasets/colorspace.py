"""Turn any decoded image into upright 8-bit sRGB, as it would look on a white page."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageOps

_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0
# Scanners often store 8 or 12 bits in 16. Read as 16, those would be black.
_WHITES = (255, 4095, 65535)


def to_srgb(image: Image.Image) -> Image.Image:
    """The image in RGB, with its EXIF rotation and colour profile applied, and laid on white."""
    is_inverted = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO
    image.load()
    with suppress(Exception):  # broken metadata does not make a picture unreadable
        image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode[0] in "IF":
        image = _to_8_bits(image, is_inverted)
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


def _to_8_bits(image: Image.Image, is_inverted: bool) -> Image.Image:
    values = np.asarray(image).astype(np.float32)
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    if low < -0.1 * high:  # signed, as in CT: no level is black but the lowest
        black, white = low, high
    elif image.mode == "F" and high < 32:  # resampling leaves unit floats a little above 1
        black, white = 0, 1 if high < 1.5 else high
    else:
        slack = 1.1 if image.mode == "F" else 1
        black, white = 0, next((level for level in _WHITES if high <= level * slack), high)
    levels = np.nan_to_num((values - black) / (white - black)).clip(0, 1)
    levels = 1 - levels if is_inverted else levels
    if isinstance(clear := image.info.get("transparency"), int):
        levels[values == clear] = 1
    return Image.fromarray(np.rint(levels * 255).astype(np.uint8))


@lru_cache(maxsize=16)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(source).lower():
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):  # damaged, or made for another mode
        return None
