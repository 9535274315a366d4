"""DICOM files, through pydicom. No tag's value leaves this module, not even in an error."""

import io
import logging
from contextlib import suppress
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut, apply_voi_lut
from pydicom.pixels.utils import pixel_array

from fedcausal_app.datasets.groups import hash_of_patient
from fedcausal_app.datasets.images.picture import DecodingError, Deep, Picture, Remark, check_size

_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_NO_PATIENT = {"", "0", "anon", "anonymous", "anonymized", "anonymised", "none", "na", "unknown"}
_FAR = 2**30  # beyond both ends of any window
# This module is also a pydicom plugin for the JPEG variants that Pillow cannot decode, because
# pydicom's own plugin for them needs a library under the GPL.
_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
DECODER_DEPENDENCIES = dict.fromkeys((*_JPEG, *_JPEG_LS), ("imagecodecs",))

logging.getLogger("pydicom").setLevel(logging.CRITICAL)  # it quotes the tags that it dislikes


def decode_dicom(raw: bytes) -> Picture:
    """The middle frame, as a viewer would show it. A loop or a volume often starts blank."""
    try:
        return _decode(pydicom.dcmread(io.BytesIO(raw), force=True))
    except (DecodingError, MemoryError):
        raise
    except Exception:  # pydicom raises many kinds, and their texts can hold a tag's value
        raise DecodingError("a DICOM file that is damaged, or holds a video") from None


def _decode(file: Dataset) -> Picture:
    if not any(tag in file for tag in _PIXEL_TAGS):
        raise DecodingError("a DICOM file that holds no image, or is cut short")
    check_size(file.Columns, file.Rows)
    if "TransferSyntaxUID" not in file.file_meta:  # old scanners write no header
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    frames = int(file.get("NumberOfFrames") or 1)
    middle = (frames - 1) // 2
    values = pixel_array(file, index=middle)
    image: Image.Image | Deep
    if file.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(values, file)[..., :3]
        has_16_bits = colours.dtype != np.uint8 and _palette(values.dtype, file).max() > 255
        image = Image.fromarray((colours >> 8 if has_16_bits else colours).astype(np.uint8))
    elif values.ndim == 3:
        image = Image.fromarray(values) if values.dtype == np.uint8 else Deep(values)
    else:
        _lift_frame_tags(file, middle)
        image = _grey(values, file)
    patient = str(file.get("PatientID") or "").strip()
    hashed = "" if patient.lower() in _NO_PATIENT else hash_of_patient(patient)
    return Picture(image, (Remark.FRAMES,) if frames > 1 else (), hashed)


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
    is_rescaled = file.get("RescaleSlope") or file.get("ModalityLUTSequence")
    values = (apply_modality_lut(stored, file) if is_rescaled else stored).astype(np.float32)
    windowed = None
    with suppress(ValueError, TypeError):  # a window without a width counts as none
        windowed = _apply_window(values, file)
    if stored.dtype == np.uint8 and file.BitsStored == 8 and windowed is None:
        return Image.fromarray(255 - stored if is_inverted else stored).convert("RGB")
    if isinstance(padding := file.get("PixelPaddingValue"), int):
        values[stored == padding] = np.nan
    return Deep(values, is_inverted, windowed=windowed)


def _apply_window(values: NDArray[np.float32], file: Dataset) -> NDArray[np.float32] | None:
    """The values from 0 to 1 under the file's own window or lookup table, if it has one."""
    has_table = bool(file.get("VOILUTSequence"))
    if not (has_table or file.get("WindowWidth")):
        return None
    kind = np.int64 if has_table else np.float64
    black, white = np.sort(apply_voi_lut(np.array([-_FAR, _FAR], kind), file)).astype(float)
    return np.asarray((apply_voi_lut(values.astype(kind), file) - black) / (white - black), "f4")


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
