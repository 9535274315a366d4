"""Choose the decoder for a file's bytes, and turn its image into upright sRGB."""

import io
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, EXTRASAMPLES, SAMPLESPERPIXEL

from fedcausal_app.datasets.images.picture import DecodingError, Deep, Picture, Remark, check_size

# The formats are named because Pillow hands some others, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_PAGED = ("TIFF", "GIF", "WEBP", "PNG", "AVIF")  # a JPEG's second frame is only a preview
DICOM_SUFFIXES = {".dcm", ".dicom"}
DICOM_PREAMBLE = 132  # bytes
_MOST_VALUES = 2**30
_NEARLY_OPAQUE = 250


def is_dicom(raw: bytes) -> bool:
    """Whether a file starts as DICOM does. pydicom's own check would cost its slow import."""
    return raw[128:DICOM_PREAMBLE] == b"DICM"


def is_bare_dicom(raw: bytes) -> bool:
    """Whether a file starts with a DICOM element, as those of older scanners do, with no preamble.

    Its first tag is of group 2 or 8, and is followed by a value's type or by a short length.
    """
    return bool(re.match(rb"[\x02\x08]\0[\0-\x20]\0([A-Z]{2}|[\0-\xff]\0\0\0)", raw))


def decode(raw: bytes, suffix: str, eight_bit_colour: bool) -> Picture:
    """Decode by content. The suffix only marks a DICOM file that has no header."""
    if is_dicom(raw) and not (eight_bit_colour and imagecodecs.tiff_check(raw)):  # it can be both
        return _from_dicom(raw)
    try:
        image = Image.open(io.BytesIO(raw), formats=_FORMATS)
    except UnidentifiedImageError:
        if imagecodecs.tiff_check(raw):
            return _from_tiff(raw)
        if raw[4:8] == b"ftyp":
            return _from_heif(raw)
        if suffix in DICOM_SUFFIXES or is_bare_dicom(raw):
            return _from_dicom(raw)
        raise
    with image:
        check_size(*image.size)
        if eight_bit_colour:
            return from_pillow(image, eight_bit_colour)
        tags = getattr(image, "tag_v2", {})
        has_other_bands = 0 in tags.get(EXTRASAMPLES, ()) or tags.get(SAMPLESPERPIXEL, 1) > 4
        if has_other_bands or np.max(tags.get(BITSPERSAMPLE, 1)) > 8:
            return _from_tiff(raw)
        has_pages = image.format in _PAGED and getattr(image, "is_animated", False)
        bands = _deep_colours(image, raw)
        picture = from_pillow(image) if bands is None else Picture(Deep.of(image, bands))
        return _with_pages(picture, has_pages)


def from_pillow(image: Image.Image, eight_bit_colour: bool = False) -> Picture:
    """The picture in an image that is already open."""
    if image.mode[0] in "IF":
        return Picture(Deep.of(image))
    if not eight_bit_colour and alpha_is_data(image):
        return Picture(to_srgb(image.convert(image.mode[:-1])), (Remark.BANDS,))
    return Picture(to_srgb(image))


def _with_pages(picture: Picture, has_pages: bool) -> Picture:
    return picture._replace(remarks=(*picture.remarks, Remark.PAGES)) if has_pages else picture


def _from_dicom(raw: bytes) -> Picture:
    from fedcausal_app.datasets.images.dicom import decode_dicom  # pydicom is slow to import

    return decode_dicom(raw)


def _deep_colours(image: ImageFile.ImageFile, raw: bytes) -> NDArray[Any] | None:
    """The values of a colour image of over 8 bits, which Pillow would cut. Otherwise `None`."""
    if image.mode not in ("RGB", "RGBA", "LA"):
        return None
    match image.format, image.tile:  # the tile holds what Pillow has parsed of the header
        case "PPM", [("ppm", _, offset, (_, int(white)))] if white > 255:
            return np.ndarray((image.height, image.width, 3), ">u2", raw, offset)
        case "PNG", [(*_, str(raw_mode))] if ";16" in raw_mode:
            return np.asarray(imagecodecs.png_decode(raw))
        case "JPEG2000", _ if (values := imagecodecs.jpeg2k_decode(raw)).itemsize > 1:
            return np.asarray(values)
    return None


def _from_heif(raw: bytes) -> Picture:
    import pi_heif

    file = pi_heif.open_heif(io.BytesIO(raw))
    check_size(*file.size)
    return _with_pages(from_pillow(file[file.primary_index].to_pillow()), len(file) > 1)


def _from_tiff(raw: bytes) -> Picture:
    """A TIFF file with deep values, or with bands beyond colour and transparency."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(raw)) as file:
        page = file.pages.first
        check_size(page.imagewidth, page.imagelength)
        if page.size > _MOST_VALUES:
            raise DecodingError(f"over {_MOST_VALUES:,} values in its bands")
        if page.photometric not in (0, 1, 2):
            raise DecodingError("a deep TIFF that is neither grey nor RGB: save it as one")
        remarks = [Remark.PAGES] if file.pages.is_multipage or page.imagedepth > 1 else []
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # plane, row, column, sample
        values = planes.transpose(1, 2, 0, 3).reshape(*planes.shape[1:3], -1)
        colours = 3 if values.shape[2] >= 3 else 1
        alpha = None
        if values.shape[2] == colours + 1 and any(page.extrasamples) and values.dtype.kind == "u":
            alpha = (values[..., -1] >> 8 * (values.itemsize - 1)).astype(np.uint8)
        elif values.shape[2] > colours:
            remarks.append(Remark.BANDS)
        deep = Deep(
            values[..., :3] if colours == 3 else values[..., 0],
            page.photometric == 0,
            alpha,
            int(page.tags.valueof("Orientation", 1)),
            page.iccprofile,
        )
    is_shallow = values.dtype == np.uint8
    return Picture(to_srgb(deep.to_image((0, 255))) if is_shallow else deep, tuple(remarks))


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
