"""A site's reply as fixed-point digits, which a secure sum adds exactly, and the mean reply.

Flower's own quantisation has 22 bits, and clips what lies outside ±8. These digits are whole and
inside its range, so it changes nothing. A value that does not fit is an error.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.arrays import Arrays, join, select
from fedcausal_app.errors import RunError
from fedcausal_app.protocol.replies import Layout, Reply

BASE = 2**30  # Flower rounds to 32-bit integers
_UPDATE = ("weights", "extras")  # these fields get a weighted mean, and all others a plain one
_OPTIONAL_SCORES = ("worst_accuracy", "minority_accuracy", "auc")
# Sites differ in which scores they have. Each is sent with a 1 if it is there, and else as zeros.


class FixedPoint(NamedTuple):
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
        return {name: parts[index].reshape(shape) for index, (name, shape) in enumerate(layout)}


FINE = FixedPoint(2, 2.0**16)  # a site's share of the change of the weights, to 1e-13
WIDE = FixedPoint(3, 2.0**44)  # statistics, counts and scores, to 3e-14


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


def summands(
    reply: Reply, fields: Sequence[str], before: Arrays, share: float
) -> tuple[Arrays, Arrays]:
    """What the `fields` put in the fine format, and what in the wide one.

    `before` are the weights that the site was sent, and `share` is its weight in their mean.
    """
    base, fine = join({"weights": before}), Arrays()
    wide = {"share": np.array(share), "sites": np.array(1)}
    for field in fields:
        value = getattr(reply, field)
        if field in _UPDATE:
            for name, array in join({field: value}).items():
                fine[name] = share * (array.astype(np.float64) - base.get(name, 0))
        elif field == "validation" and value:
            for name in dict.fromkeys([*_OPTIONAL_SCORES, *value]):
                score = value.get(name)
                wide[f"{field}/{name}"] = np.array([score or 0, score is not None], np.float64)
        elif isinstance(value, Mapping):
            wide |= {f"{field}/{name}": np.asarray(part) for name, part in value.items()}
        elif value is not None:
            wide[field] = np.array(value)
    return fine, wide


def mean_fields(
    reply: type[Reply], fine: Arrays, wide: Arrays, before: Arrays, dtypes: Mapping[str, str]
) -> dict[str, Any]:
    """Undo `summands`, given their sums over the sites: each summed field's mean."""
    base, sites, means = join({"weights": before}), float(wide["sites"]), Arrays()
    for name, change in fine.items():
        mean = base.get(name, 0) + change / wide["share"]
        is_whole = np.dtype(dtypes[name]).kind != "f"
        if name.endswith("running_var"):  # a variance of zero may round to just below
            mean = np.where(mean > -1e-6, np.abs(mean), mean)
        means[name] = np.asarray(np.rint(mean) if is_whole else mean, dtypes[name])

    fields: dict[str, Any] = {}
    for field in reply.model_fields:
        parts = select(wide, field).items()
        if field in _UPDATE:
            fields[field] = select(means, field)
        elif field in reply.array_fields():
            fields[field] = {name: np.asarray(value / sites) for name, value in parts}
        elif field == "validation":
            fields[field] = {name: round(float(value / n), 12) for name, (value, n) in parts if n}
        elif parts:
            fields[field] = {name: float(value) / sites for name, value in parts}
        elif field in wide:
            fields[field] = float(wide[field]) / sites
    return fields
