"""DICOM's greyscale pipeline (PS3.3 C.11): the modality transform, the VOI and the presentation.

pydicom's own functions misread tables that start at 0, or that have other than 16 bits.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from scipy.special import expit

Values = NDArray[np.float64]


def modality_values(stored: NDArray[Any], file: Dataset) -> Values:
    """The stored values in the modality's units, such as Hounsfield's."""
    if table := _table(file, "ModalityLUTSequence"):
        return _look_up(stored, table, file)[0]
    slope, intercept = _first(file, "RescaleSlope") or 1, _first(file, "RescaleIntercept") or 0
    return np.asarray(stored * slope + intercept, np.float64)


def voi_levels(values: Values, file: Dataset) -> Values | None:
    """The values from 0 to 1 under the file's first table or window, if it has either."""
    if table := _table(file, "VOILUTSequence"):
        entries, white = _look_up(values, table, file)
        return entries / white
    centre, width = _first(file, "WindowCenter"), _first(file, "WindowWidth")
    if centre is None or not width or width < 0:
        return None
    match str(file.get("VOILUTFunction")).upper():
        case "SIGMOID":
            return np.asarray(expit(4 * (values - centre) / width))
        case "LINEAR_EXACT":
            return ((values - centre) / width + 0.5).clip(0, 1)
    if width <= 1:  # a threshold, or a window for floats that LINEAR does not define
        return (values > centre - 0.5).astype(np.float64) if width == 1 else None
    return ((values - centre + 0.5) / (width - 1) + 0.5).clip(0, 1)


def is_reversed(file: Dataset) -> bool:
    """Whether its presentation shape is the opposite of what its photometry alone would give."""
    opposite = "IDENTITY" if file.PhotometricInterpretation == "MONOCHROME1" else "INVERSE"
    return str(file.get("PresentationLUTShape")).upper() == opposite


def _first(file: Dataset, tag: str) -> float | None:
    try:
        return float(np.ravel(file.get(tag))[0])
    except (IndexError, TypeError, ValueError):  # absent, empty or no number
        return None


def _table(file: Dataset, sequence: str) -> Dataset | None:
    tables: list[Dataset] = file.get(sequence) or []
    is_filled = tables and tables[0].get("LUTDescriptor") and tables[0].get("LUTData")
    return tables[0] if is_filled else None


def _look_up(values: NDArray[Any], table: Dataset, file: Dataset) -> tuple[Values, int]:
    """Each value's entry, and the largest entry that the table's depth allows."""
    count, first, bits = table.LUTDescriptor
    count = count % 2**16 or 2**16
    if first >= 2**15 and (file.get("PixelRepresentation") or values.min() < 0):
        first -= 2**16  # it is signed, though the file's encoding does not say so
    if isinstance(data := table.LUTData, bytes):
        order = ">" if file.original_encoding[1] is False else "<"
        data = np.frombuffer(data, f"{order}u2" if len(data) >= 2 * count else "u1")
    entries = np.ravel(data)[:count].astype(np.int64) % 2**16
    positions = (np.nan_to_num(values).astype(np.int64) - first).clip(0, len(entries) - 1)
    return entries[positions].astype(np.float64), 2 ** max(
        bits, int(entries.max()).bit_length()
    ) - 1
