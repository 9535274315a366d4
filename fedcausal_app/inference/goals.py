"""What a user asks of `calibrate`, and the order statistics of held-out scores that give it."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy.stats import binom

from fedcausal_app.common.names import name_key
from fedcausal_app.errors import unknown
from fedcausal_app.settings.schema import Options

_ROUNDING = 1e-9


class Goals(Options):
    """What the calibrated model is to promise."""

    positive: str | None = None
    sensitivity: float | None = Field(None, gt=0, lt=1)
    confidence: float = Field(0.95, gt=0, lt=1)
    coverage: float | None = Field(None, gt=0, lt=1)
    seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if (self.positive is None) != (self.sensitivity is None):
            raise ValueError("Give --positive CLASS and --sensitivity together, or neither")
        return self

    def positive_among(self, classes: Sequence[str]) -> int | None:
        """The number of the positive class."""
        if self.positive is None:
            return None
        keys = list(map(name_key, classes))
        if name_key(self.positive) not in keys:
            raise unknown("class", self.positive, classes)
        return keys.index(name_key(self.positive))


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
