"""A pydicom plugin for lossless JPEG, 12-bit JPEG and JPEG-LS, which Pillow cannot decode.

pydicom's own plugin for them all needs a library under the GPL. This one uses imagecodecs.
"""

import imagecodecs
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
DECODER_DEPENDENCIES = dict.fromkeys((*_JPEG, *_JPEG_LS), ("imagecodecs",))


def register() -> None:
    """Let pydicom use this plugin."""
    for syntax in DECODER_DEPENDENCIES:
        get_decoder(syntax).add_plugin("fedcausal", (__name__, "decode_frame"))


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
