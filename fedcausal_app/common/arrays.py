"""Named NumPy arrays: the form in which weights are averaged, hashed and stored."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
Value = TypeVar("Value")  # an array or a tensor
_BLOCK = 2**15  # values, whose products then stay in the processor's cache


def weighted_mean(items: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    """The weighted average of several sets of weights, summed in float64 in the order given.

    Every array keeps its dtype, so integer buffers are rounded.
    """
    shares = np.asarray(weights, dtype=np.float64) / np.sum(weights)
    mean: Arrays = {}
    for name, first in items[0].items():
        flat = np.zeros(first.size, dtype=np.float64)
        for item, share in zip(items, shares, strict=True):
            values = np.broadcast_to(item[name], first.shape).reshape(-1)
            for start in range(0, first.size, _BLOCK):
                flat[start : start + _BLOCK] += share * values[start : start + _BLOCK]
        if not np.issubdtype(first.dtype, np.floating):
            np.rint(flat, out=flat)
        mean[name] = flat.astype(first.dtype).reshape(first.shape)
    return mean


def is_statistic(name: str, array: NDArray[Any]) -> bool:
    """Whether the array is a counter or a running statistic, which no gradient updates."""
    is_running = name.endswith(("running_mean", "running_var"))
    return is_running or not np.issubdtype(array.dtype, np.floating)


def clip_change(after: Arrays, before: Arrays, longest: float | None) -> Arrays:
    """`after`, with its update from `before` clipped to an L2 norm of `longest`."""
    if longest is None:
        return after
    learnt = [name for name, array in before.items() if not is_statistic(name, array)]
    distance = length(after[name].astype(np.float64) - before[name] for name in learnt)
    if distance <= longest:
        return after
    return weighted_mean([after, before], [longest, distance - longest])


def length(arrays: Iterable[NDArray[Any]]) -> float:
    """The L2 norm of all the arrays' values together."""
    return float(np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays)))


def total(items: Iterable[Arrays]) -> Arrays:
    """The sum of several sets of arrays, name by name, in float64 and in the order given."""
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
    """One group of the arrays that `join` merged, without the `group/` prefix."""
    if lazily := getattr(arrays, "select", None):  # arrays that are kept on disk are not loaded
        return cast(dict[str, Value], lazily(group))
    prefix = f"{group}/"
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }
