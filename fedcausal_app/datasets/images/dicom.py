"""DICOM files, through pydicom. No tag's value leaves this module, not even in an error."""

import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import pixel_array

from fedcausal_app.datasets.groups import hash_of_id
from fedcausal_app.datasets.images import greyscale
from fedcausal_app.datasets.images.picture import (
    LOCALIZER,
    DecodingError,
    Deep,
    Part,
    Picture,
    Remark,
    check_size,
)

_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_ID_TAGS = ("PatientID", "StudyInstanceUID", "SeriesInstanceUID")
_LOCALIZERS = {"LOCALIZER", "SCOUT", "TOPOGRAM"}
# Words in the names of those kinds of file that accompany a scan.
_COMPANIONS = r" SR |Document| State |Segmentation|^RT (?!Image)|Raw Data|Encapsulated|Waveform"
# This module is also a pydicom plugin for the JPEG variants that Pillow cannot decode, because
# pydicom's own plugin for them needs a library under the GPL.
_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
DECODER_DEPENDENCIES = dict.fromkeys((*_JPEG, *_JPEG_LS), ("imagecodecs",))

logging.getLogger("pydicom").setLevel(logging.CRITICAL)  # it quotes the tags that it dislikes


def decode_dicom(raw: bytes) -> Picture:
    """The middle frame, as a viewer would show it. A loop or a volume often starts blank."""
    frames = dicom_frames(raw)
    picture = frames[(len(frames) - 1) // 2].load()
    return picture._replace(remarks=(Remark.FRAMES,)) if len(frames) > 1 else picture


def dicom_frames(raw: bytes, is_of_case: bool = False) -> list[Part]:
    """Each frame of a file. A case passes over what accompanies a scan, as over its localizer."""
    with _without_tags_in_errors():
        file = pydicom.dcmread(io.BytesIO(raw), force=True)
        if is_of_case and re.search(_COMPANIONS, uid.UID(file.get("SOPClassUID") or "").name):
            raise DecodingError(LOCALIZER)
        if not any(tag in file for tag in _PIXEL_TAGS):
            raise DecodingError("a DICOM file that holds no image, or is cut short")
        if _LOCALIZERS & {str(word).upper() for word in np.ravel(file.get("ImageType"))}:
            raise DecodingError(LOCALIZER)
        check_size(file.Columns, file.Rows)
        if "TransferSyntaxUID" not in file.file_meta:  # old scanners write no header
            file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        if not 0 < (count := int(file.get("NumberOfFrames") or 1)) <= len(raw):
            raise ValueError("impossible number of frames")
    names = (f"frame {number + 1}" if count > 1 else "" for number in range(count))
    return [Part(name, partial(_decode, file, number)) for number, name in enumerate(names)]


def series_of(path: Path) -> str:
    """A hash of the series of a file with one frame. Empty for several frames, or for no id."""
    with suppress(DecodingError), _without_tags_in_errors():
        file = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        if int(file.get("NumberOfFrames") or 1) == 1:
            return hash_of_id(str(file.get("SeriesInstanceUID") or ""))
    return ""


@contextmanager
def _without_tags_in_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (DecodingError, MemoryError):
        raise
    except Exception:  # pydicom raises many kinds, and their texts can hold a tag's value
        raise DecodingError("a DICOM file that is damaged, or holds a video") from None


@_without_tags_in_errors()
def _decode(file: Dataset, frame: int) -> Picture:
    values = pixel_array(file, index=frame)
    image: Image.Image | Deep
    if file.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(values, file)[..., :3]
        has_16_bits = colours.dtype != np.uint8 and _palette(values.dtype, file).max() > 255
        image = Image.fromarray((colours >> 8 if has_16_bits else colours).astype(np.uint8))
    elif values.ndim == 3:
        image = Image.fromarray(values) if values.dtype == np.uint8 else Deep(values)
    else:
        _lift_frame_tags(file, frame)
        image = _grey(values, file)
    ids = tuple(hash_of_id(str(file.get(tag) or "")) for tag in _ID_TAGS)
    is_reversed = values.ndim == 2 and greyscale.is_reversed(file)
    return Picture(image, (), ids, is_reversed)


def _palette(index_type: np.dtype[Any], file: Dataset) -> NDArray[Any]:
    return apply_color_lut(np.arange(256**index_type.itemsize).astype(index_type), file)


def _lift_frame_tags(file: Dataset, frame: int) -> None:
    """Enhanced files keep the rescale and the window in sequences, where pydicom does not look."""
    groups = [*file.get("SharedFunctionalGroupsSequence", [])]
    groups += file.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    for group in groups:
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            for item in group.get(name, []):
                file.update(item)


def _grey(stored: NDArray[Any], file: Dataset) -> Image.Image | Deep:
    is_inverted = file.PhotometricInterpretation == "MONOCHROME1"
    values = greyscale.modality_values(stored, file)
    levels = greyscale.voi_levels(values, file)
    if stored.dtype == np.uint8 and file.BitsStored == 8 and levels is None:
        return Image.fromarray(255 - stored if is_inverted else stored).convert("RGB")
    if isinstance(padding := file.get("PixelPaddingValue"), int):
        values[stored == padding] = np.nan
        levels = None if levels is None else np.where(stored == padding, np.nan, levels)
    # A CT scanner's derived maps, as of perfusion, name other units.
    units = str(file.get("RescaleType") or "HU").upper()
    is_ct = file.get("Modality") == "CT" and "RescaleIntercept" in file and stored.itemsize > 1
    return Deep(
        values.astype(np.float32),
        is_inverted,
        windowed=None if levels is None else levels.astype(np.float32),
        is_hounsfield=is_ct and units in ("HU", "US"),
    )


def is_available(syntax: str) -> bool:
    """Whether this plugin decodes the transfer syntax. pydicom asks by this name."""
    return syntax in DECODER_DEPENDENCIES


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    """One frame's values, in the colour space that the file stores."""
    if runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(frame)
    else:
        space = "RGB" if runner.samples_per_pixel == 3 else "GRAYSCALE"  # so that none is converted
        values = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return bytes(values.tobytes())


for _syntax in DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin("fedcausal", (__name__, "decode_frame"))
