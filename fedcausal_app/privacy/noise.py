"""Gaussian noise from the operating system's entropy. No seed has a say in it."""

import math
import os

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.arrays import Arrays, length
from fedcausal_app.settings.schema import Privacy


def gaussian(shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Standard normal values, by the inverse CDF of 52 random bits each."""
    from scipy.special import ndtri

    bits = np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64) >> np.uint64(12)
    return np.asarray(ndtri((bits + 0.5) / 2**52)).reshape(shape)


def noised(arrays: Arrays, deviation: float) -> Arrays:
    """The arrays with Gaussian noise of this standard deviation on every value."""
    return {name: array + deviation * gaussian(array.shape) for name, array in arrays.items()}


def sensitivity(dp: Privacy) -> float:
    """How far one protected unit can move a release."""
    return dp.clip if dp.unit == "site" else 1.0


def bounded(arrays: Arrays, longest: float) -> Arrays:
    """No longer than `longest`. What has diverged becomes zero, since a refusal would tell."""
    size = length(arrays.values())
    if not math.isfinite(size):
        return {name: np.zeros(array.shape) for name, array in arrays.items()}
    return {name: array * (longest / max(size, longest)) for name, array in arrays.items()}
