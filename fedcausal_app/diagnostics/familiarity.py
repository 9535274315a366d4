"""The flag for unfamiliar images: those with a large PCA residual on the sources' features.

The server fits the axes to half of the sources' validation images. The other half sets the limit of
distance. `models.calibration.Calibration` holds both, and applies them.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.datasets.types import Indices
from fedcausal_app.diagnostics.sums import Floats, histogram
from fedcausal_app.methods.symmetric import fold, unfold
from fedcausal_app.models.calibration import IMAGES_FOR_AN_AXIS, IS_ABSOLUTE, Calibration, sketch

_DISTANCE_EDGES = 2.0 ** np.linspace(-16, 12, 449)
_FAMILIAR_SHARE = 0.99
_AXES = 16
_FOLDS = 5


def sums_to_fit(features: Tensor, labels: Indices, classes: int) -> Arrays:
    """A site's class counts, and the second moments of its features with a last one that is 1."""
    padded = pad(sketch(features), (0, 1), value=1)
    counts = np.bincount(labels, minlength=classes)
    return {"unit/counts": counts, "unit/moments": fold(padded.T @ padded).numpy()}


def fit_axes(sums: Arrays) -> Arrays:
    """The `mean` and the principal `axes` of the features, from the total of `sums_to_fit`."""
    moments = unfold(sums["unit/moments"]).numpy()
    count = moments[-1, -1]
    mean = moments[-1, :-1] / count
    _, axes = np.linalg.eigh(moments[:-1, :-1] / count - np.outer(mean, mean))
    wanted = max(_AXES, len(sums["unit/counts"]))
    kept = max(min(wanted, len(mean) // 2, round(count) // IMAGES_FOR_AN_AXIS), 1)
    principal = np.array(axes[:, -kept:].T, np.float32, order="C")
    return {
        "mean": mean.astype(np.float32),
        "axes": principal,
        IS_ABSOLUTE: np.ones((), np.float32),
    }


def distance_histogram(features: Tensor, axes: Arrays, least: int) -> Floats:
    """A site's histogram of its images' distances from the axes that `fit_axes` gave."""
    return histogram(Calibration(familiar=axes).distance(features).numpy(), _DISTANCE_EDGES, least)


def fit_limit(distances: Floats) -> Floats:
    """The distance within which 99% of the images lie, from the total of their histograms."""
    position = np.searchsorted(np.cumsum(distances), _FAMILIAR_SHARE * distances.sum() - 1e-9)
    return np.asarray(_DISTANCE_EDGES[min(position, len(_DISTANCE_EDGES) - 1)], np.float32)


def fit_to_site(features: Tensor) -> Arrays:
    """The flag, from one site's own images. The limit is cross-validated."""

    def axes_of(rows: Tensor) -> Arrays:
        return fit_axes(sums_to_fit(rows, np.zeros(len(rows), np.int64), 1))

    folds = torch.arange(len(features)) % _FOLDS
    distances = sum(
        distance_histogram(features[folds == fold], axes_of(features[folds != fold]), 1)
        for fold in range(_FOLDS)
    )
    return axes_of(features) | {"limit": fit_limit(np.asarray(distances))}
