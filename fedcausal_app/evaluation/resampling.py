"""95% intervals for scores and for their differences, by a paired bootstrap.

Each draw resamples the patients, or the images where there are no groups, and the seeds. All runs
in a figure are scored on the same draw, so what they share cancels in a difference.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from fedcausal_app.datasets.types import Indices, Split
from fedcausal_app.evaluation.intervals import Estimate, wilson_interval
from fedcausal_app.evaluation.metrics import LogProbabilities

_DRAWS = {"n_resamples": 2000, "batch": 100}


class Answers(NamedTuple):
    """How one model did on each image of one split."""

    units: Indices  # what is resampled: each image's patient, or else the image itself
    labels: Indices
    right: NDArray[np.bool_]

    @classmethod
    def of(cls, split: Split, found: LogProbabilities) -> Self:
        """The answers that these log-probabilities give on `split`."""
        units = np.arange(len(split)) if split.units is None else split.units
        return cls(units, split.labels, found.argmax(axis=1) == split.labels)


BySeed = Sequence[Sequence[Answers]]  # a figure is the mean over a seed's splits, then over seeds


def mean_score(scored: BySeed, is_balanced: bool) -> float:
    """The accuracy or the balanced accuracy, as a mean over splits and then over seeds."""
    units = _units_of(scored)
    return float(_scores_by_seed(scored, is_balanced, units, np.ones((len(units), 1))).mean())


def estimate(scored: BySeed, is_balanced: bool, minus: BySeed = ()) -> Estimate:
    """`mean_score` with its interval. With `minus`, of the same seeds, the paired difference."""
    from scipy.stats import bootstrap  # slow to import

    units = _units_of([*scored, *minus])

    def statistic(drawn_units: Indices, drawn_seeds: Indices, axis: int) -> NDArray[Any]:
        counts = np.stack([np.bincount(one, minlength=len(units)) for one in drawn_units], axis=1)
        scores = _scores_by_seed(scored, is_balanced, units, counts)
        if minus:
            scores -= _scores_by_seed(minus, is_balanced, units, counts)
        return np.asarray(np.take_along_axis(scores.T, drawn_seeds, axis).mean(axis))

    # SciPy needs two observations. A single seed that is listed twice resamples to itself.
    samples = [range(count) if count > 1 else [0, 0] for count in (len(units), len(scored))]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        found = bootstrap(samples, statistic, method="percentile", rng=0, **_DRAWS)
    # A draw that misses every image of a small test has no score.
    low, high = np.nanpercentile(found.bootstrap_distribution, [2.5, 97.5]).tolist()

    value = mean_score(scored, is_balanced) - (mean_score(minus, is_balanced) if minus else 0)
    # Resampling cannot show errors that no image had, so a perfect score would have no width.
    least_reach = wilson_interval(0, len(units))[1]
    low, high = min(low, value - least_reach), max(high, value + least_reach)
    return Estimate(value, max(low, -1.0 if minus else 0.0), min(high, 1.0))


def _units_of(scored: BySeed) -> Indices:
    return np.unique(np.concatenate([one.units for splits in scored for one in splits]))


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
        return np.array([np.nanmean([score(one) for one in splits], axis=0) for splits in scored])
