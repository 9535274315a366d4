"""Checks on what a site sends, before any of it touches the model."""

import math
from collections.abc import Mapping

import numpy as np

from fedcausal_app.arrays import Arrays
from fedcausal_app.errors import RunError


def check_layout(site: str, weights: Arrays, expected: Arrays) -> None:
    def layout(arrays: Arrays) -> set[tuple[str, str, tuple[int, ...]]]:
        return {(name, array.dtype.name, array.shape) for name, array in arrays.items()}

    if difference := layout(weights) ^ layout(expected):
        raise RunError(f"Site {site!r} sent weights of another model: see {min(difference)}.")


def check_finite(site: str, number: int, arrays: Arrays, metrics: Mapping[str, float]) -> None:
    broken = [name for name, value in metrics.items() if not math.isfinite(value)]
    broken += [name for name, array in arrays.items() if not np.isfinite(array).all()]
    if broken:
        raise RunError(
            f"Training diverged at site {site!r} in round {number}: {broken[0]!r} is not finite. "
            "Lower 'lr', or set precision=fp32."
        )
