"""A symmetric matrix travels as its upper triangle, at half the size."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def fold(matrix: Tensor) -> Tensor:
    """The upper triangle of a symmetric matrix, row by row, as a vector."""
    return matrix[torch.ones_like(matrix, dtype=torch.bool).triu()]


def unfold(triangle: NDArray[Any]) -> Tensor:
    """The float64 symmetric matrix that `fold` gave this vector for."""
    side = math.isqrt(2 * len(triangle))
    matrix = np.zeros((side, side))
    upper = np.triu(np.ones((side, side), dtype=bool))
    matrix[upper] = matrix.T[upper] = triangle
    return torch.from_numpy(matrix)
