"""DICOM's greyscale pipeline on generated files, against DCMTK's renderer."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, uid

from fedcausal_app.datasets.images.reader import Reader


def table(rng, first, count, bits, is_signed):
    """A rising curve. Its data is of 16-bit words, as a list or as bytes."""
    item = Dataset()
    item.add_new("LUTDescriptor", "SS" if is_signed else "US", [count, first, bits])
    entries = np.rint(np.linspace(0, 1, count) ** rng.uniform(0.5, 2) * (2**bits - 1)).astype("<u2")
    item.add_new("LUTData", *[("OW", entries.tobytes()), ("US", entries.tolist())][rng.integers(2)])
    return [item]


def random_file(rng):
    """A file with a random choice of each attribute in the pipeline, and DCMTK's flags for it."""
    bits, is_signed = int(rng.choice([8, 10, 12])), bool(rng.integers(2))
    low = -(2 ** (bits - 1)) * is_signed
    kind = f"{'i' if is_signed else 'u'}{1 if bits == 8 else 2}"
    file = Dataset()
    file.SOPClassUID = uid.SecondaryCaptureImageStorage
    stored = rng.integers(low, low + 2**bits, (24, 24)).astype(kind)
    file.set_pixel_data(stored, f"MONOCHROME{rng.integers(1, 3)}", bits)
    span, has_whole_values = np.array([low, low + 2**bits - 1]), True
    match rng.integers(3):
        case 1:
            file.RescaleSlope = slope = float(rng.choice([1, 2, -1, 0.5]))
            file.RescaleIntercept = intercept = float(rng.choice([0, -1024, 100]))
            span, has_whole_values = np.sort(span * slope + intercept), slope != 0.5
        case 2:
            depth, first = int(rng.choice([8, 12, 14])), low + int(rng.choice([0, 1, 40]))
            file.ModalityLUTSequence = table(rng, first, 2**bits - 40, depth, is_signed)
            span = np.array([0, 2**depth - 1])
    width = int(span[1] - span[0])
    if shape := [None, "IDENTITY", "INVERSE"][rng.integers(3)]:
        file.PresentationLUTShape = shape
    if has_whole_values and rng.integers(2):
        first, depth = int(span[0] + rng.choice([0, 1, width // 4])), int(rng.choice([8, 12, 16]))
        file.VOILUTSequence = table(rng, first, width // 2, depth, first < 0)
        return file, ["--use-voi-lut", "1"]
    file.WindowCenter = [int(span[0] + width * rng.uniform(0.3, 0.7)), 0]
    file.WindowWidth = [int(width * rng.uniform(0.4, 1.2)), 1]
    if function := [None, "LINEAR", "SIGMOID"][rng.integers(3)]:
        file.VOILUTFunction = function
    return file, ["--use-window", "1"]


def shown(file):
    file.save_as("scan.dcm", enforce_file_format=True)
    return np.asarray(Reader().open(Path("scan.dcm")), int)[..., 0]


@pytest.mark.parametrize("seed", range(4))
def test_every_picture_is_dcmtks(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        file, flags = random_file(rng)
        ours = shown(file)
        subprocess.run(["dcm2pnm", "--quiet", *flags, "scan.dcm", "scan.pgm"], check=True)
        # It truncates where we round, and after a slope of 0.5 too.
        assert np.abs(ours - np.asarray(Image.open("scan.pgm"))).max() <= 3, file


def ramp(**tags):
    file = Dataset()
    file.SOPClassUID = uid.SecondaryCaptureImageStorage
    file.set_pixel_data(np.arange(0, 4096, 16, dtype=np.uint16).reshape(16, 16), "MONOCHROME2", 12)
    file.update(tags)
    return file


def test_what_dcmtk_does_not_render():
    levels = np.arange(256).reshape(16, 16)
    window = {"WindowCenter": 2040, "WindowWidth": 4080, "VOILUTFunction": "LINEAR_EXACT"}
    assert np.array_equal(shown(ramp(**window)), levels)

    empty, packed = Dataset(), Dataset()
    empty.add_new("LUTDescriptor", "US", None)
    assert np.array_equal(shown(ramp(ModalityLUTSequence=[empty], **window)), levels)
    packed.LUTDescriptor = [4096, 0, 8]
    packed.add_new("LUTData", "OW", (np.arange(4096) // 16).astype(np.uint8).tobytes())
    assert np.array_equal(shown(ramp(VOILUTSequence=[packed])), levels)

    floats = ramp(BitsAllocated=32, **window)
    del floats.PixelData, floats.BitsStored, floats.HighBit, floats.PixelRepresentation
    floats.FloatPixelData = (16 * levels).astype("<f4").tobytes()
    assert np.array_equal(shown(floats), levels)
