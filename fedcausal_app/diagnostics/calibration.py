"""Temperature scaling, and the reliability diagram that sets confidence against accuracy."""

from typing import Any

import numpy as np
from scipy.special import log_softmax

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.datasets.types import Indices
from fedcausal_app.diagnostics.sums import Floats, by_class

TEMPERATURES = 2.0 ** (np.arange(-24, 25) / 8)  # the candidates
UNSCALED = int(np.argmin(abs(TEMPERATURES - 1)))  # the index of a temperature of 1
_BINS = 10


def site_sums(logs: Floats, labels: Indices, temperatures: Floats, least: int) -> Arrays:
    """A site's sums at each temperature, from its log-probabilities.

    `losses` has the cross-entropy against the true class, and against a uniform label.
    `reliability` has, for each bin of confidence, its images, their confidence and their hits.
    """
    if len(labels) < least:
        logs, labels = logs[:0], labels[:0]
    rows = np.arange(len(labels))
    predicted = logs.argmax(axis=1)
    losses, reliability = [], []
    for temperature in temperatures:
        scaled = log_softmax(logs.astype(np.float64) / temperature, axis=1) if len(rows) else logs
        losses.append([-scaled[rows, labels].sum(), -scaled.sum() / logs.shape[1]])
        confidence = np.exp(scaled[rows, predicted])
        bins = np.minimum((confidence * _BINS).astype(np.int64), _BINS - 1)
        columns = np.stack([np.ones(len(rows)), confidence, predicted == labels], axis=1)
        reliability.append(_join_small_bins(by_class(columns, bins, _BINS), least))
    return {"losses": np.array(losses, np.float64), "reliability": np.array(reliability)}


def _join_small_bins(bins: Floats, least: int) -> Floats:
    """Merge each bin of under `least` images into its nearest. Dropping it would hide errors."""
    filled = np.flatnonzero(bins[:, 0])
    while len(filled) > 1 and bins[filled, 0].min() < least:
        small = filled[bins[filled, 0].argmin()]
        filled = filled[filled != small]
        bins[filled[np.abs(filled - small).argmin()]] += bins[small]
        bins[small] = 0
    return bins


def count_images(sums: Arrays) -> int:
    """How many images are in the sums that a temperature is fitted to."""
    return round(float(sums["reliability"][0, :, 0].sum()))


def best_temperature(sums: Arrays) -> int:
    """The index in `TEMPERATURES` with the lowest loss. A tie goes to the one nearest 1.

    The labels are smoothed as in Platt scaling, so that a perfect score on few images does not
    make the model certain.
    """
    smoothing = 2 / (count_images(sums) + 2)
    losses = sums["losses"] @ [1 - smoothing, smoothing]
    return int(np.lexsort((np.abs(np.log(TEMPERATURES)), losses.round(9)))[0])


def reliability_curve(sums: Arrays, temperature_index: int) -> dict[str, Any]:
    """The filled bins of the reliability diagram, and the expected calibration `error`."""
    bins = sums["reliability"][temperature_index]
    counts, confidence, right = bins[bins[:, 0] > 1e-9].T
    return {
        "confidence": (confidence / counts).tolist(),
        "accuracy": (right / counts).tolist(),
        "count": counts.round().astype(int).tolist(),
        "error": float(np.abs(confidence - right).sum() / max(counts.sum(), 1)),
    }
