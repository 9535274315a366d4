"""Choose the decoder for a file's bytes. Pillow reads most, but cuts deep colour to 8 bits."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from fedcausal_app.datasets.decoding.colorspace import alpha_is_data, to_srgb
from fedcausal_app.datasets.decoding.deep import Deep
from fedcausal_app.datasets.decoding.picture import DecodingError, Picture, Remark, check_size

# The formats are named because Pillow hands some others, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_PAGED = ("TIFF", "GIF", "WEBP", "PNG", "AVIF")  # a JPEG's second frame is only a preview
DICOM_SUFFIXES = {".dcm", ".dicom"}
DICOM_MARK = slice(128, 132), b"DICM"
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BITS, _SAMPLES, _EXTRA_SAMPLES = 258, 277, 338  # TIFF tags
_PNG_DEPTH = 24  # the place of that byte
_MOST_VALUES = 2**30


def decode(raw: bytes, suffix: str, eight_bit_colour: bool) -> Picture:
    """Decode by content. The suffix only marks a DICOM file that has no header."""
    if raw[DICOM_MARK[0]] == DICOM_MARK[1] and not (eight_bit_colour and raw[:4] in _TIFF_MARKS):
        return _from_dicom(raw)
    try:
        image = Image.open(io.BytesIO(raw), formats=_FORMATS)
    except UnidentifiedImageError:
        if raw[:4] in _TIFF_MARKS:
            return _from_tiff(raw)
        if raw[4:8] == b"ftyp":
            return _from_heif(raw)
        if suffix in DICOM_SUFFIXES:
            return _from_dicom(raw)
        raise
    with image:
        check_size(*image.size)
        if eight_bit_colour:
            return from_pillow(image, eight_bit_colour)
        tags = getattr(image, "tag_v2", {})
        has_other_bands = 0 in tags.get(_EXTRA_SAMPLES, ()) or tags.get(_SAMPLES, 1) > 4
        if has_other_bands or np.max(tags.get(_BITS, 1)) > 8:
            return _from_tiff(raw)
        has_pages = image.format in _PAGED and getattr(image, "is_animated", False)
        bands = _deep_colours(image, raw)
        picture = from_pillow(image) if bands is None else Picture(Deep.of(image, bands))
        return picture._replace(remarks=picture.remarks + (Remark.PAGES,) * has_pages)


def from_pillow(image: Image.Image, eight_bit_colour: bool = False) -> Picture:
    """The picture in an image that is already open."""
    if image.mode[0] in "IF":
        return Picture(Deep.of(image))
    if not eight_bit_colour and alpha_is_data(image):
        return Picture(to_srgb(image.convert(image.mode[:-1])), (Remark.BANDS,))
    return Picture(to_srgb(image))


def _deep_colours(image: ImageFile.ImageFile, raw: bytes) -> NDArray[Any] | None:
    """The values of a colour image that has more than 8 bits, or `None` for any other."""
    if image.mode not in ("RGB", "RGBA", "LA"):
        return None
    if image.format == "PPM" and (tile := image.tile[0]).codec_name == "ppm":
        assert isinstance(tile.args, tuple)
        if tile.args[-1] > 255:
            values = np.frombuffer(raw, ">u2", 3 * image.width * image.height, tile.offset)
            return values.reshape(image.height, image.width, 3)
    if image.format == "JPEG2000" or (image.format == "PNG" and raw[_PNG_DEPTH] == 16):
        import imagecodecs

        read = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
        if (values := read(raw)).itemsize > 1:
            return np.asarray(values)
    return None


def _from_dicom(raw: bytes) -> Picture:
    from fedcausal_app.datasets.decoding.dicom import decode_dicom

    return decode_dicom(raw)


def _from_heif(raw: bytes) -> Picture:
    import pillow_heif

    file = pillow_heif.open_heif(io.BytesIO(raw))
    check_size(*file.size)
    picture = from_pillow(file[file.primary_index].to_pillow())
    return Picture(picture.image, picture.remarks + (Remark.PAGES,) * (len(file) > 1))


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
        remarks = [Remark.PAGES] * (file.pages.is_multipage or page.imagedepth > 1)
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
    return Picture(to_srgb(deep.shown((0, 255))) if is_shallow else deep, tuple(remarks))
