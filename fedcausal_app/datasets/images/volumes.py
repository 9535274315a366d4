"""The slices of a NIfTI volume, through nibabel."""

import gzip
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.windows import Window
from fedcausal_app.datasets.images.picture import DecodingError, Deep, Part, Picture, needs_extra

_GZIP = b"\x1f\x8b"
_MOST_VOXELS = 2**29
_AIR = -800  # only Hounsfield units go so low
_THICK = 1.5  # slices that lie this much further apart than their pixels are the scanner's own


def is_volume(start: bytes) -> bool:
    """Whether a file starts as NIfTI does, or is compressed, as no other image of ours is."""
    return start.startswith(_GZIP) or start[344:347] == b"n+1" or start[4:7] == b"n+2"


def volume_slices(path: Path) -> list[Part]:
    """The slices that are not blank, turned as a DICOM viewer shows them.

    They are axial, unless the scanner took them in another plane. MRI has no fixed scale, so each
    volume has a window of its own. CT, which is known by its air, has the usual one.
    """
    nibabel = needs_extra("nibabel")
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        kind = nibabel.Nifti2Image if stream.read(8)[4:7] == b"n+2" else nibabel.Nifti1Image
        stream.seek(0)
        image = kind.from_stream(stream)
        if not 3 <= image.ndim <= 4 or math.prod(image.shape) > _MOST_VOXELS:
            raise DecodingError(f"no volume of 3 or 4 axes and at most {_MOST_VOXELS:,} voxels")
        stored = image.get_fdata(dtype=np.float32)
    turn = nibabel.io_orientation(image.affine)
    voxels = nibabel.apply_orientation(stored, turn)  # toward the right, the front and the head
    source = np.argsort(turn[:, 0])  # each of these axes in the file
    spacing = nibabel.affines.voxel_sizes(image.affine)[source]
    spacing[np.equal(voxels.shape[:3], 1)] = np.inf
    axis = int(spacing.argmax()) if spacing.max() > _THICK * spacing[2] else 2
    is_reversed = turn[source[axis], 1] < 0

    parts = []
    volumes = np.moveaxis(voxels.reshape(*voxels.shape[:3], -1), (3, axis), (0, 1))
    for count, volume in enumerate(volumes, 1):
        low, high = Deep(volume[:, ::2, ::2]).limits
        window = None if low < _AIR else (low, max(high, low + 1e-6))
        for number, values in enumerate(volume[::-1] if is_reversed else volume, 1):
            if np.ptp(np.nan_to_num(values)):
                name = f"slice {number}" + (f" of volume {count}" if len(volumes) > 1 else "")
                parts.append(Part(name, partial(_picture, values[::-1, ::-1].T, window)))
    if not parts:
        raise DecodingError("a blank volume")
    return parts


def _picture(values: NDArray[Any], window: Window | None) -> Picture:
    if window is None:
        return Picture(Deep(values, is_hounsfield=True))
    low, high = window
    return Picture(Deep(values, windowed=((values - low) / (high - low)).clip(0, 1)))
