"""Limits on a score that hold for new images, from the order of held-out images' scores."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom

_ROUNDING = 1e-9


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
