"""95% intervals for scores and for their differences, by a paired bootstrap.

Each draw resamples the patients, or the images where there are no groups, and the seeds. All runs
in a figure are scored on the same draw, so what they share cancels in a difference.

`scipy.stats.bootstrap` does not serve here. It refuses a sample of one, such as a single seed, and
gives no interval if any draw misses every image of a small test.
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

_DRAWS = 2000
_DRAWS_AT_ONCE = 100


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
    return float(_Scorer(scored, units, is_balanced).by_seed(np.ones((len(units), 1))).mean())


def estimate(scored: BySeed, is_balanced: bool, minus: BySeed = ()) -> Estimate:
    """`mean_score` with its interval. With `minus`, of the same seeds, the paired difference."""
    units = _units_of([*scored, *minus])
    first, second = (_Scorer(side, units, is_balanced) for side in (scored, minus))
    rng = np.random.default_rng(0)
    drawn = []
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        picks = rng.integers(len(units), size=(_DRAWS_AT_ONCE, len(units)))
        counts = np.stack([np.bincount(one, minlength=len(units)) for one in picks], axis=1)
        by_seed = first.by_seed(counts) - (second.by_seed(counts) if minus else 0)
        seeds = rng.integers(len(scored), size=by_seed.shape)
        drawn.append(np.take_along_axis(by_seed, seeds, axis=0).mean(axis=0))
    low, high = np.nanpercentile(np.concatenate(drawn), [2.5, 97.5]).tolist()

    value = mean_score(scored, is_balanced) - (mean_score(minus, is_balanced) if minus else 0)
    # Resampling cannot show errors that no image had, so a perfect score would have no width.
    least_reach = wilson_interval(0, len(units))[1]
    low, high = min(low, value - least_reach), max(high, value + least_reach)
    return Estimate(value, max(low, -1.0 if minus else 0.0), min(high, 1.0))


def _units_of(scored: BySeed) -> Indices:
    return np.unique(np.concatenate([one.units for splits in scored for one in splits]))


class _Scorer:
    """Scores the answers as if each unit stood in them a given number of times."""

    def __init__(self, scored: BySeed, units: Indices, is_balanced: bool) -> None:
        def tables(answers: Answers) -> tuple[csr_array, csr_array]:
            """The right answers and all images, each counted by (class, unit)."""
            labels = answers.labels if is_balanced else np.zeros_like(answers.labels)
            rows = np.unique(labels, return_inverse=True)[1]
            places = rows, np.searchsorted(units, answers.units)
            shape = rows.max() + 1, len(units)
            right = csr_array((answers.right.astype(float), places), shape)
            return right, csr_array((np.ones(len(rows)), places), shape)

        self._tables = [[tables(answers) for answers in splits] for splits in scored]

    def by_seed(self, counts: NDArray[Any]) -> NDArray[np.float64]:
        """Scores as (seed, draw), from counts as (unit, draw). Absent classes are left out."""
        scores = []
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            for splits in self._tables:
                recalls = [(right @ counts) / (images @ counts) for right, images in splits]
                scores.append(np.nanmean([np.nanmean(one, axis=0) for one in recalls], axis=0))
        return np.array(scores)
