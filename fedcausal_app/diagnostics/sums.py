"""What a site sends for the report: sums over its images, which add up from site to site."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from fedcausal_app.arrays import Arrays
from fedcausal_app.datasets.types import Indices
from fedcausal_app.evaluation.metrics import LogProbabilities

Floats = NDArray[Any]
TEMPERATURES = 2.0 ** (np.arange(-24, 25) / 8)
ODDS_EDGES = np.sinh(np.linspace(-7, 7, 299)) / 12  # of log-odds, finest where most errors lie
DISTANCE_EDGES = 2.0 ** np.linspace(-16, 12, 449)
CONFIDENCE_BINS = 10
MOST_CLASSES = 100  # for the sums whose size grows with the square of the classes, or nearly
_MOST_CORRELATED = 256


def by_class(values: Floats, labels: Indices, classes: int) -> Floats:
    sums = np.zeros((classes, *values.shape[1:]))
    for label in np.unique(labels):
        sums[label] = values[labels == label].sum(axis=0, dtype=np.float64)
    return sums


def histogram(values: Floats, edges: Floats, least: int = 1) -> Floats:
    """Neighbouring values first take their mean, in groups of `least` or more."""
    if least > 1 and len(values):
        groups = np.array_split(np.sort(values), max(len(values) // least, 1))
        values = np.concatenate([np.full(len(group), group.mean()) for group in groups])
    return np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)


def prediction_sums(
    found: LogProbabilities, labels: Indices, temperatures: Floats, least: int = 1
) -> Arrays:
    """No bin holds fewer than `least` images, and a class with fewer is in no sum by class.

    `scored` counts all the images and their errors, so that the server knows what is left out.
    """
    scored = np.array([len(labels), np.sum(found.argmax(axis=1) != labels)])
    if len(labels) < least:
        found, labels = found[:0], labels[:0]
    classes, rows, predicted = found.shape[1], np.arange(len(labels)), found.argmax(axis=1)
    is_right, losses, reliability = predicted == labels, [], []
    for temperature in temperatures:
        softened = (
            log_softmax(found.astype(np.float64) / temperature, axis=1) if len(rows) else found
        )
        losses.append([-softened[rows, labels].sum(), -softened.sum() / classes])
        confidence = np.exp(softened[rows, predicted])
        bins = np.minimum((confidence * CONFIDENCE_BINS).astype(np.int64), CONFIDENCE_BINS - 1)
        columns = np.stack([np.ones(len(rows)), confidence, is_right], axis=1)
        reliability.append(_join_small_bins(by_class(columns, bins, CONFIDENCE_BINS), least))
    common = np.bincount(labels, minlength=1)[labels] >= least
    if not common.all():
        found, labels = found[common], labels[common]
        predicted, is_right = predicted[common], is_right[common]
    sums = {
        "scored": scored,
        "counts": np.bincount(labels, minlength=classes),
        "hits": np.bincount(labels[is_right], minlength=classes),
        "claimed": np.bincount(predicted, minlength=classes),
        "losses": np.array(losses, np.float64),  # of the true class, and of a class at random
        "reliability": np.array(reliability),
    }
    if classes <= MOST_CLASSES:
        pairs = np.bincount(labels * classes + predicted, minlength=classes**2)
        sums |= {"confusion": pairs.reshape(classes, classes), "odds": _odds(found, labels, least)}
    return sums


def _join_small_bins(bins: Floats, least: int) -> Floats:
    """Each bin of under `least` images joins its nearest. Dropping it would hide errors."""
    filled = np.flatnonzero(bins[:, 0])
    while len(filled) > 1 and bins[filled, 0].min() < least:
        small = filled[bins[filled, 0].argmin()]
        filled = filled[filled != small]
        bins[filled[np.abs(filled - small).argmin()]] += bins[small]
        bins[small] = 0
    return bins


def _odds(found: LogProbabilities, labels: Indices, least: int) -> Floats:
    """For each class, histograms of its log-odds on its own images and on all others."""
    logs = found.astype(np.float64)
    rest = np.log(np.exp(logs) @ (1 - np.eye(logs.shape[1])) + 1e-300)
    return np.array(
        [
            [
                histogram(odds[side], ODDS_EDGES, least)
                for side in (labels == label, labels != label)
            ]
            for label, odds in enumerate((logs - rest).T)
        ]
    )


def class_moments(values: Floats, labels: Indices, classes: int) -> Arrays:
    return {
        "counts": np.bincount(labels, minlength=classes),
        "sums": by_class(values, labels, classes),
        "squares": np.square(values, dtype=np.float64).sum(axis=0),
    }


def pair_moments(values: Floats) -> Floats:
    """Of evenly spaced features, and of a last one that is 1."""
    spaced = values[:, :: -(-values.shape[1] // _MOST_CORRELATED)].astype(np.float64)
    padded = np.pad(spaced, [(0, 0), (0, 1)], constant_values=1)
    return np.asarray(padded.T @ padded)
