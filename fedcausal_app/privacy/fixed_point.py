"""Real numbers as whole digits, which a secure sum adds exactly.

Flower's own quantisation has 22 bits, and clips what lies outside ±8. These digits are whole and
inside its range, so it changes nothing. A value that does not fit is an error.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.errors import RunError
from fedcausal_app.protocol.replies import Layout

BASE = 2**30  # Flower rounds to 32-bit integers


class Format(NamedTuple):
    """A fixed-point format: so many digits of `BASE`, for values up to ±`limit`."""

    digits: int
    limit: float  # of one site's values

    def encode(self, arrays: Arrays) -> NDArray[np.float64]:
        """Digits from -BASE/2 to BASE/2, as (digit, value)."""
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise RunError(f"{name!r} is not finite")
            if (np.abs(array) > self.limit).any():
                raise RunError(f"{name!r} is too large for secure aggregation. Lower 'lr'")
        rest = np.concatenate([np.zeros(0), *(np.ravel(array) for array in arrays.values())])
        rest *= BASE / 2 / self.limit
        digits = np.empty((self.digits, len(rest)))
        for digit in digits:
            np.rint(rest, out=digit)
            rest -= digit
            rest *= BASE
        return digits

    def decode(self, digits: NDArray[Any], layout: Layout) -> Arrays:
        """The arrays, also from a sum of several sites' digits."""
        units = 2 * self.limit / float(BASE) ** np.arange(1, self.digits + 1)
        ends = np.cumsum([math.prod(shape) for _, shape in layout], dtype=np.int64)
        parts = np.split(units @ digits, ends)
        return {
            name: part.reshape(shape) for (name, shape), part in zip(layout, parts, strict=False)
        }


FINE = Format(2, 2.0**16)  # a site's share of the change of the weights, to 1e-13
WIDE = Format(3, 2.0**44)  # statistics, counts and scores, to 3e-14


def bytes_of_a_digit(sites: int) -> int:
    """Enough that the sum over these sites never wraps around."""
    return math.ceil((sites * BASE).bit_length() / 8)


def to_bytes(digits: NDArray[Any], width: int) -> NDArray[np.uint8]:
    """Each digit as its lowest `width` bytes, since the others are always zero."""
    return np.ascontiguousarray(digits.astype("<i8")[..., None].view(np.uint8)[..., :width])


def from_bytes(packed: NDArray[Any]) -> NDArray[np.int64]:
    """Undo `to_bytes`."""
    whole = np.zeros((*packed.shape[:-1], 8), np.uint8)
    whole[..., : packed.shape[-1]] = packed
    return whole.view("<i8")[..., 0]
