"""What the features are like: their Fisher score, their redundancy, and the overlap of masks."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fedcausal_app.common.arrays import Arrays, select
from fedcausal_app.datasets.types import Indices
from fedcausal_app.diagnostics.sums import Floats, by_class

_PARTS = ("features", "kept", "inactive")
_MOST_CORRELATED = 256  # features


def class_moments(parts: Mapping[str, Tensor], labels: Indices, classes: int) -> Arrays:
    """A site's sums for the Fisher score, of all features and of those a mask keeps or drops."""
    sums = {}
    for name in _PARTS:
        if name in parts:
            values = parts[name].numpy()
            sums[f"{name}/counts"] = np.bincount(labels, minlength=classes)
            sums[f"{name}/sums"] = by_class(values, labels, classes)
            sums[f"{name}/squares"] = np.square(values, dtype=np.float64).sum(axis=0)
    return sums


def site_sums(parts: Mapping[str, Tensor]) -> Arrays:
    """A site's sums for the redundancy (`pairs`) and, if the model has one, of its `mask`.

    `pairs` are the second moments of evenly spaced features, and of a last feature that is 1.
    """
    values = parts.get("kept", parts["features"]).numpy()
    subset = values[:, :: math.ceil(values.shape[1] / _MOST_CORRELATED)].astype(np.float64)
    padded = np.pad(subset, [(0, 0), (0, 1)], constant_values=1)
    sums = {"pairs": padded.T @ padded}
    if "mask" in parts:
        sums["mask"] = parts["mask"].sum(dim=0).numpy()
    return sums


def summarise(sums: Arrays) -> dict[str, Any]:
    """The `fisher` score of each part and the `redundancy`, as far as the sums allow."""
    fisher = {part: _fisher_score(moments) for part in _PARTS if (moments := select(sums, part))}
    if "pairs" in sums:
        return {"fisher": fisher, "redundancy": _redundancy(sums["pairs"])}
    return {"fisher": fisher}


def _fisher_score(moments: Arrays) -> float | None:
    """Variance between classes over variance within, as a mean over the features that vary."""
    counts, sums = moments["counts"][:, None], moments["sums"]
    explained = (sums**2 / counts.clip(1e-9)).sum(axis=0)
    between = explained - sums.sum(axis=0) ** 2 / max(counts.sum(), 1)
    within = moments["squares"] - explained
    varies = within > 1e-9 * moments["squares"] + 1e-30
    return float((between[varies] / within[varies]).mean()) if varies.any() else None


def _redundancy(pairs: Floats) -> float | None:
    """FedUni's R: the mean absolute correlation between the features that vary."""
    moments = pairs / max(pairs[-1, -1], 1)
    covariance = moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])
    varies = covariance.diagonal() > 1e-9 * moments.diagonal()[:-1] + 1e-30
    covariance = covariance[varies][:, varies]
    spread = np.sqrt(covariance.diagonal())
    return float(np.abs(covariance / np.outer(spread, spread)).mean()) if varies.any() else None


def mask_overlap(masks: Arrays) -> dict[str, Any]:
    """The sites' `names`, and the `cosines` between each two of their summed masks."""
    stacked = np.stack(list(masks.values()))
    unit = stacked / np.linalg.norm(stacked, axis=1, keepdims=True).clip(1e-30)
    return {"names": list(masks), "cosines": (unit @ unit.T).tolist()}
