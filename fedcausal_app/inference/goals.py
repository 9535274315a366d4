"""What a user asks of `calibrate`, and the order statistics of held-out scores that give it."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, model_validator
from scipy.stats import binom

from fedcausal_app.common.names import name_key, some_of
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.settings.options import Options

_ROUNDING = 1e-9
_LEAST_SHARE = 1e-3  # a class that the site does not expect stays possible
_TOGETHER = "Give --positive CLASS and --sensitivity together, or neither"
Share = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _read_shares(given: Any) -> Any:
    """A dict, from text such as `a=0.9,b=0.1` or `a=90%, b=10%`."""
    if not isinstance(given, str):
        return given
    pair = r"\s*([^=]+?)\s*=\s*(\d*\.?\d+)\s*%?\s*(?:,|$)"
    pairs = re.findall(pair, given)
    if not re.fullmatch(f"(?:{pair})+", given) or len(dict(pairs)) < len(pairs):
        raise ValueError("Give each class once, as in --shares benign=0.9,malignant=0.1")
    return {name: float(share) for name, share in pairs}


class Goals(Options):
    """What the calibrated model is to promise, and the class shares that the site expects."""

    shares: Annotated[dict[str, Share], BeforeValidator(_read_shares)] | None = None
    positive: str | None = None
    sensitivity: float | None = Field(default=None, gt=0, lt=1)
    confidence: float = Field(default=0.95, gt=0, lt=1)
    coverage: float | None = Field(default=None, gt=0, lt=1)
    seed: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if self.positive and not self.sensitivity:
            raise ValueError(_TOGETHER)
        return self

    def positive_among(self, classes: Sequence[str]) -> int | None:
        """The number of the positive class."""
        if self.sensitivity and not self.positive:
            raise InputError(f"{_TOGETHER}.")
        return None if self.positive is None else number_of(self.positive, classes)

    def shares_of(self, classes: Sequence[str]) -> NDArray[np.float64] | None:
        """Each class's share, in this order. They were given as fractions or as percent."""
        if self.shares is None:
            return None
        given = {number_of(name, classes): share for name, share in self.shares.items()}
        if missing := [name for number, name in enumerate(classes) if number not in given]:
            raise InputError(f"--shares lacks {some_of(missing)}. Give every class, if only as 0.")
        shares = np.array([given[number] for number in range(len(classes))])
        if not any(math.isclose(shares.sum(), whole, rel_tol=0.03) for whole in (1, 100)):
            raise InputError(f"The shares add up to {shares.sum():g}. Make that 1, or 100.")
        shares = np.maximum(shares / shares.sum(), _LEAST_SHARE)
        return np.asarray(shares / shares.sum())


def number_of(name: str, classes: Sequence[str]) -> int:
    """The place of a class that a user has named."""
    keys = list(map(name_key, classes))
    if name_key(name) not in keys:
        raise unknown("class", name, classes)
    return keys.index(name_key(name))


def positives_needed(sensitivity: float, confidence: float) -> int:
    """The fewest positives whose lowest score keeps the sensitivity with this confidence."""
    return math.ceil(math.log(1 - confidence) / math.log(sensitivity) - _ROUNDING)


def sensitive_threshold(
    scores: NDArray[np.float32], sensitivity: float, confidence: float
) -> float:
    """The highest of the positives' scores that new positives reach at this rate.

    It is the Neyman-Pearson umbrella of Tong, Feng and Li (Science Advances, 2018).
    """
    chances = binom.sf(np.arange(len(scores)), len(scores), 1 - sensitivity)
    return float(np.sort(scores)[np.flatnonzero(chances >= confidence - _ROUNDING)[-1]])


def images_needed(coverage: float) -> int:
    """The fewest images that can give this coverage."""
    return math.ceil(coverage / (1 - coverage) - _ROUNDING)


def conformal_limit(scores: NDArray[np.float32], coverage: float) -> float:
    """The score that a new image's true class reaches at this rate: split conformal prediction."""
    rank = math.ceil((len(scores) + 1) * coverage - _ROUNDING)
    return float(np.sort(scores)[-rank])
