"""Readers for the file formats of benchmarks. Each returns images and their class numbers."""

import bz2
import gzip
import pickletools
import struct
from collections.abc import Sequence
from contextlib import AbstractContextManager
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from fedcausal_app.datasets.types import Indices, Pixels
from fedcausal_app.errors import InputError, as_input_error

Labelled = tuple[Pixels, Indices]  # (N, height, width) or (N, height, width, 3)


def reading(path: Path) -> AbstractContextManager[None]:
    """Turn whatever a parser raises on a damaged file into an `InputError` that names `path`."""
    return as_input_error(lambda reason: f"Cannot read {path} ({reason}). Download it again.")


def _paired(images: Any, labels: Any) -> Labelled:
    if len(images) != len(labels):
        raise ValueError(f"{len(images)} images have {len(labels)} labels")
    if images.dtype != np.uint8:
        images = np.rint(images * (255 if images.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)
    return images, np.asarray(labels).astype(np.int64)


def _unpacked(path: Path) -> bytes:
    raw = path.read_bytes()
    if raw.startswith(b"\x1f\x8b"):
        return gzip.decompress(raw)
    return bz2.decompress(raw) if raw.startswith(b"BZh") else raw


def read_idx(images: Path, labels: Path) -> Labelled:
    """Read MNIST's IDX format, plain or compressed."""

    def read(path: Path, rank: int) -> Pixels:
        with reading(path):
            raw = _unpacked(path)
            magic, *shape = struct.unpack_from(f">{1 + rank}I", raw)
            if magic != 0x800 + rank:
                raise ValueError("not an idx file of bytes")
            return np.frombuffer(raw, np.uint8, offset=4 + 4 * rank).reshape(shape)

    return _paired(read(images, 3), read(labels, 1))


def read_libsvm(path: Path) -> Labelled:
    """Read USPS in LIBSVM's format, where pixels run from -1 to 1 and labels from 1."""
    from sklearn.datasets import load_svmlight_file

    values, labels = load_svmlight_file(BytesIO(_unpacked(path)), n_features=256, zero_based=False)
    return _paired((values.toarray().reshape(-1, 16, 16) + 1) / 2, labels - 1)


def read_hdf5(path: Path, part: str) -> Labelled:
    """Read the `train` or `test` part of USPS from an HDF5 file."""
    try:
        import h5py
    except ImportError:
        raise InputError(f"Reading {path} needs another package. Run: pip install h5py") from None
    with h5py.File(path) as file:
        return _paired(file[part]["data"][:].reshape(-1, 16, 16), file[part]["target"][:])


def read_mat(path: Path, images_key: str = "X", labels_key: str = "y") -> Labelled:
    """Read digits in MATLAB's format. A number as key picks a row of the cell array `dataset`."""
    from scipy.io import loadmat

    if images_key.isdigit():
        images, labels = loadmat(path)["dataset"][int(images_key)]
    else:
        content = loadmat(path, variable_names=[images_key, labels_key])
        images, labels = content[images_key], content[labels_key]
    is_one_hot = labels.ndim == 2 and min(labels.shape) > 1
    labels = labels.argmax(axis=1) if is_one_hot else labels.ravel() % 10  # SVHN's 0 is 10
    if images.shape[-2:] == (3, len(labels)):
        images = np.moveaxis(images, -1, 0)
    elif images.ndim == 4 and images.shape[1] in (1, 3):
        images = np.moveaxis(images, 1, -1)
    return _paired(images[..., 0] if images.shape[-1] == 1 else images, labels)


def _pickled_values(path: Path) -> list[str | int]:
    """The strings and integers in a pickle, in order. It is only parsed, so none of it runs."""
    values: list[str | int] = []
    for opcode, argument, _ in pickletools.genops(path.read_bytes()):
        if isinstance(argument, bytes | bytearray):
            values.append(argument.decode("latin-1"))
        elif opcode.name.startswith("BININT") or (
            isinstance(argument, str) and opcode.name != "GLOBAL"
        ):
            values.append(argument)  # type: ignore[arg-type]
    return values


def read_cifar(paths: Sequence[Path], labels_key: str) -> Labelled:
    """Read CIFAR's batches, in the Python or the binary version."""
    images, labels = [], []
    for path in paths:
        with reading(path):
            if path.suffix == ".bin":
                label_bytes = 1 if labels_key == "labels" else 2  # CIFAR-100 has a coarse one too
                rows = np.fromfile(path, np.uint8).reshape(-1, label_bytes + 3072)
                pixels, numbers = rows[:, -3072:], rows[:, -3073].tolist()
            else:
                values = _pickled_values(path)
                blob = max((value for value in values if isinstance(value, str)), key=len)
                pixels = np.frombuffer(blob.encode("latin-1"), np.uint8).reshape(-1, 3072)
                after = values[values.index(labels_key) + 1 :]
                numbers = [value for value in after if isinstance(value, int)][: len(pixels)]
            images.append(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
            labels += numbers
    return _paired(np.concatenate(images), labels)


def read_corruption(path: Path, labels: Path, severity: int) -> Labelled:
    """Read a file of CIFAR-C, which holds the test set five times. Severity 0 takes all five."""
    images, numbers = _paired(np.load(path, mmap_mode="r"), np.load(labels))
    size = len(numbers) // 5
    rows = slice((severity - 1) * size, severity * size) if severity else slice(None)
    return images[rows], numbers[rows]
