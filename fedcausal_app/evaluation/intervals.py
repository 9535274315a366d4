"""95% intervals: Wilson's for a proportion, and a paired bootstrap for scores and differences.

Each bootstrap draw resamples the patients, or the images where there are no groups, and the seeds.
All runs in a figure are scored on the same draw, so what they share cancels in a difference.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from fedcausal_app.datasets.types import Indices, Split
from fedcausal_app.evaluation.metrics import LogProbabilities, effective_size

_Z = 1.959964  # the normal distribution's 97.5% quantile
_DRAWS = {"n_resamples": 2000, "batch": 100}
RATES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}


class Estimate(NamedTuple):
    """A value and the bounds of its 95% interval."""

    value: float
    low: float
    high: float


def wilson_interval(accuracy: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy on `count` images.

    SciPy's `binomtest` gives the same for whole numbers, but takes no others. Here `count` may be
    an effective sample size, and `accuracy` a mean over classes or sites.
    """
    centre = accuracy + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(accuracy * (1 - accuracy) / count + _Z**2 / (4 * count**2))
    return (centre - reach) / (1 + _Z**2 / count), (centre + reach) / (1 + _Z**2 / count)


def proportion(is_right: NDArray[np.bool_], units: Indices) -> Estimate:
    """The share that is right, with Wilson's interval at the effective sample size.

    A patient's images are not independent. Their number counts as far as the patients' results
    show that they are (Rao and Scott, 1992; Korn and Graubard, 1998).
    """
    from scipy.stats import t  # slow to import

    numbers = np.unique(units, return_inverse=True)[1]
    sizes, right = np.bincount(numbers), np.bincount(numbers, is_right)
    count, patients, share = len(units), len(sizes), float(is_right.mean())
    effective = effective_size(sizes)  # if each patient's images all agree
    if 1 < patients < count and 0 < share < 1:
        variance = patients / (patients - 1) * np.square(right - share * sizes).sum() / count**2
        few = (t.ppf(0.975, count - 1) / t.ppf(0.975, patients - 1)) ** 2
        effective = max(effective, few * min(count, share * (1 - share) / max(variance, 1e-12)))
    low, high = wilson_interval(share, effective)
    return Estimate(share, float(np.clip(low, 0, share)), float(np.clip(high, share, 1)))


def class_rates(
    predicted: Indices, labels: Indices, units: Indices, classes: Sequence[str], least: int = 1
) -> dict[str, dict[str, Any]]:
    """Each class's `RATES` against the rest, with intervals. Under `least` cases, all is `None`."""
    by_class: dict[str, dict[str, Any]] = {}
    for number, name in enumerate(classes):
        is_it, is_said = labels == number, predicted == number
        by_class[name] = {"count": None if 0 < is_it.sum() < least else int(is_it.sum())}
        for key, among in zip(RATES, (is_it, ~is_it, is_said, ~is_said), strict=True):
            is_shown = among.sum() >= least
            rate = proportion((is_it == is_said)[among], units[among]) if is_shown else None
            by_class[name] |= {key: rate and rate.value, f"{key}_interval": rate and list(rate[1:])}
    return by_class


class Answers(NamedTuple):
    """How one model did on each image of one split."""

    units: Indices  # what is resampled: each image's patient, or else the image itself
    labels: Indices
    right: NDArray[np.bool_]

    @classmethod
    def of(cls, split: Split, logs: LogProbabilities) -> Self:
        """The answers that these log-probabilities give on `split`."""
        return cls(split.unit_numbers, split.labels, logs.argmax(axis=1) == split.labels)


BySeed = Sequence[Sequence[Answers]]  # a figure is the mean over a seed's splits, then over seeds


def mean_score(scored: BySeed, is_balanced: bool) -> float:
    """The accuracy or the balanced accuracy, as a mean over splits and then over seeds."""
    units = _units_of(scored)
    return float(_scores_by_seed(scored, is_balanced, units, np.ones((len(units), 1))).mean())


def estimate(
    scored: BySeed, is_balanced: bool, minus: BySeed = (), effective: float | None = None
) -> Estimate:
    """`mean_score` with its interval. With `minus`, of the same seeds, the paired difference.

    The interval's least width is that for the number of units, or for an `effective` smaller one.
    """
    from scipy.stats import bootstrap  # slow to import

    units = _units_of([*scored, *minus])

    def statistic(drawn_units: Indices, drawn_seeds: Indices, axis: int) -> NDArray[Any]:
        counts = np.stack([np.bincount(draw, minlength=len(units)) for draw in drawn_units], axis=1)
        scores = _scores_by_seed(scored, is_balanced, units, counts)
        if minus:
            scores -= _scores_by_seed(minus, is_balanced, units, counts)
        return np.asarray(np.take_along_axis(scores.T, drawn_seeds, axis).mean(axis))

    # SciPy needs two observations. A single seed that is listed twice resamples to itself.
    samples = [range(count) if count > 1 else [0, 0] for count in (len(units), len(scored))]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        result = bootstrap(samples, statistic, method="percentile", rng=0, **_DRAWS)
    # A draw that misses every image of a small test has no score.
    low, high = np.nanpercentile(result.bootstrap_distribution, [2.5, 97.5]).tolist()

    value = mean_score(scored, is_balanced) - (mean_score(minus, is_balanced) if minus else 0)
    # Resampling cannot show errors that no image had, so a perfect score would have no width.
    least_reach = wilson_interval(0, effective or len(units))[1]
    low, high = min(low, value - least_reach), max(high, value + least_reach)
    return Estimate(value, max(low, -1.0 if minus else 0.0), min(high, 1.0))


def _units_of(scored: BySeed) -> Indices:
    return np.unique(np.concatenate([answers.units for splits in scored for answers in splits]))


def _scores_by_seed(
    scored: BySeed, is_balanced: bool, units: Indices, counts: NDArray[Any]
) -> NDArray[np.float64]:
    """Scores as (seed, draw). `counts`, as (unit, draw), says how often each unit is drawn."""

    def score(answers: Answers) -> NDArray[Any]:
        """One split's mean recall in each draw, over the classes that the draw has."""
        labels = answers.labels if is_balanced else np.zeros_like(answers.labels)
        places = labels, np.searchsorted(units, answers.units)
        shape = labels.max() + 1, len(units)
        right = csr_array((answers.right.astype(float), places), shape) @ counts
        images = csr_array((np.ones(len(labels)), places), shape) @ counts
        return np.asarray(np.nanmean(right / images, axis=0))

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.array(
            [np.nanmean([score(split) for split in splits], axis=0) for splits in scored]
        )
