"""Sensitivity, specificity and predictive values of each class against the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.datasets.types import Indices
from fedcausal_app.evaluation.intervals import Estimate, wilson_interval

RATES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}


def class_rates(
    predicted: Indices, labels: Indices, units: Indices, classes: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Each class's rates with their 95% intervals. One without any case is `None`."""
    found = {}
    for number, name in enumerate(classes):
        is_it, is_said = labels == number, predicted == number
        own: dict[str, Any] = {"count": int(is_it.sum())}
        for rate, among in zip(RATES, (is_it, ~is_it, is_said, ~is_said), strict=True):
            one = proportion((is_it == is_said)[among], units[among]) if among.any() else None
            own |= {rate: one and one.value, f"{rate}_interval": one and [one.low, one.high]}
        found[name] = own
    return found


def proportion(is_right: NDArray[np.bool_], units: Indices) -> Estimate:
    """The share that is right, with Wilson's interval at the effective sample size.

    A patient's images are not independent. Their number counts as far as the patients' results
    show that they are (Rao and Scott, 1992; Korn and Graubard, 1998).
    """
    from scipy.stats import t  # slow to import

    numbers = np.unique(units, return_inverse=True)[1]
    sizes, right = np.bincount(numbers), np.bincount(numbers, is_right)
    count, patients, share = len(units), len(sizes), float(is_right.mean())
    effective = count**2 / float(sizes @ sizes)  # if each patient's images all agree
    if 1 < patients < count and 0 < share < 1:
        variance = patients / (patients - 1) * np.square(right - share * sizes).sum() / count**2
        few = (t.ppf(0.975, count - 1) / t.ppf(0.975, patients - 1)) ** 2
        effective = max(effective, few * min(count, share * (1 - share) / max(variance, 1e-12)))
    low, high = wilson_interval(share, effective)
    return Estimate(share, float(np.clip(low, 0, share)), float(np.clip(high, share, 1)))
