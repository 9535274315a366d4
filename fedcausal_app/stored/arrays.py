"""Named arrays as safetensors files."""

import zlib
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.stored.files import FORMAT, atomic, check_format, damaged


def write_arrays(
    path: Path, arrays: Arrays, sole_writer: bool = True, checked: bool = False
) -> None:
    """Write a safetensors file atomically. If `checked`, a checksum in it reveals damage."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"format": str(FORMAT)} | ({"crc32": _checksum(contiguous)} if checked else {})
    with atomic(path, sole_writer) as scratch:
        scratch.write_bytes(safetensors.numpy.save(contiguous, metadata))


def read_arrays(path: Path) -> Arrays:
    """Read what `write_arrays` wrote. Raises `DamagedFileError` if it is missing or damaged."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            check_format(metadata.get("format"), path)
            arrays = {name: file.get_tensor(name) for name in names}
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from error
    if "crc32" in metadata and metadata["crc32"] != _checksum(arrays):
        raise damaged(path, ValueError("its checksum is wrong"))
    return arrays


def _checksum(arrays: Arrays) -> str:
    value = 0
    for name in sorted(arrays):
        value = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, value)
    return str(value)
