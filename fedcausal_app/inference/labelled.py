"""A site's labelled images, as a model sees them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.datasets.types import Indices
from fedcausal_app.evaluation.metrics import LogProbabilities


@dataclass(frozen=True)
class Labelled:
    """A model's outputs for labelled images, with a row for each."""

    log_probabilities: LogProbabilities
    features: NDArray[np.float32]
    labels: Indices
    units: Indices  # the images of a patient, and the copies of a picture, share a number
    has_groups: bool = False
    is_adapted: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Indices | NDArray[np.bool_]) -> Self:
        """Some of the images."""
        names = ("log_probabilities", "features", "labels", "units")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})


def one_of_each(units: Indices, rng: np.random.Generator) -> Indices:
    """The position of one random image of each unit, in random order."""
    order = rng.permutation(len(units))
    return rng.permutation(order[np.unique(units[order], return_index=True)[1]])
