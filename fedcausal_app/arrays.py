"""Named NumPy arrays: the form in which weights are averaged, hashed and stored."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from fedcausal_app.storage import FORMAT, atomic, check_format, damaged

Arrays = dict[str, NDArray[Any]]
Value = TypeVar("Value")  # an array or a tensor


def weighted_mean(items: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    """Average in the order given and in float64. Integer buffers stay integers."""
    shares = np.asarray(weights, dtype=np.float64) / np.sum(weights)
    mean: Arrays = {}
    for name, first in items[0].items():
        total = np.zeros(first.shape, dtype=np.float64)
        for item, share in zip(items, shares, strict=True):
            total += share * item[name]
        if not np.issubdtype(first.dtype, np.floating):
            np.rint(total, out=total)
        mean[name] = total.astype(first.dtype)
    return mean


def is_statistic(name: str, array: NDArray[Any]) -> bool:
    """Whether it is a counter or a running statistic, which no gradient moves."""
    is_running = name.endswith(("running_mean", "running_var"))
    return is_running or not np.issubdtype(array.dtype, np.floating)


def total(items: Iterable[Arrays]) -> Arrays:
    """Sum in the order given and in float64."""
    sums: Arrays = {}
    for item in items:
        sums = {name: array.astype(np.float64) + sums.get(name, 0) for name, array in item.items()}
    return sums


def sha256(arrays: Arrays) -> str:
    """A hash of names, dtypes, shapes and values, whatever the order of the names."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.str, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def join(groups: Mapping[str, Mapping[str, Value]]) -> dict[str, Value]:
    """Merge groups of arrays under names of the form `group/name`."""
    return {
        f"{group}/{name}": array
        for group, arrays in groups.items()
        for name, array in arrays.items()
    }


def select(arrays: Mapping[str, Value], group: str) -> dict[str, Value]:
    """One group of what `join` merged."""
    prefix = f"{group}/"
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def write_arrays(path: Path, arrays: Arrays, sole_writer: bool = True) -> None:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with atomic(path, sole_writer) as scratch:
        scratch.write_bytes(safetensors.numpy.save(contiguous, {"format": str(FORMAT)}))


def read_arrays(path: Path) -> Arrays:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            check_format((file.metadata() or {}).get("format"), path)
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from error
