"""Where the model errs: counts by class, the confusion matrix, ROC curves and swapped labels."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.datasets.types import Indices
from fedcausal_app.diagnostics.sums import Floats, histogram, in_large_class
from fedcausal_app.evaluation.runs import Curve

ODDS_EDGES = np.sinh(np.linspace(-7, 7, 299)) / 12  # of log-odds, finest where most errors lie
MOST_CLASSES = 100  # above it, the confusion matrix and the ROC histograms are too large to send
_Z_ONE_SIDED = 1.644854  # the normal distribution's 95% quantile
_LEVEL = 0.01  # of the test for swapped labels


def site_sums(
    logs: Floats, labels: Indices, least: int, predicted: Indices | None = None
) -> Arrays:
    """A site's counts, from its log-probabilities.

    For each class, `counts` has its images, `hits` those predicted rightly, and `claimed` how often
    it was predicted. They leave out classes of under `least` images. `scored` counts all images and
    all errors, so that the server knows how much is left out.
    """
    classes = logs.shape[1]
    predicted = logs.argmax(axis=1) if predicted is None else predicted
    scored = np.array([len(labels), np.sum(predicted != labels)])
    shown = in_large_class(labels, least)
    labels, predicted = labels[shown], predicted[shown]
    sums = {
        "scored": scored,
        "counts": np.bincount(labels, minlength=classes),
        "hits": np.bincount(labels[predicted == labels], minlength=classes),
        "claimed": np.bincount(predicted, minlength=classes),
    }
    if classes <= MOST_CLASSES:
        pairs = np.bincount(labels * classes + predicted, minlength=classes**2)
        sums["confusion"] = pairs.reshape(classes, classes)
        sums["odds"] = _odds(logs[shown].astype(np.float64), labels, least)
    return sums


def _odds(logs: Floats, labels: Indices, least: int) -> Floats:
    """For each class, histograms of its log-odds on its own images and on all others."""
    rest = np.log(np.exp(logs) @ (1 - np.eye(logs.shape[1])) + 1e-300)
    histograms = []
    for label, odds in enumerate((logs - rest).T):
        sides = odds[labels == label], odds[labels != label]
        histograms.append([histogram(side, ODDS_EDGES, least) for side in sides])
    return np.array(histograms)


def roc_curve(odds: Floats) -> dict[str, Any] | None:
    """One class's false and true positive rates. `None` without images on both sides."""
    if not odds.sum(axis=1).all():
        return None
    steps = np.pad(odds[:, ::-1][:, odds.sum(axis=0)[::-1] > 0], [(0, 0), (1, 0)])
    true, false = steps.cumsum(axis=1) / steps.sum(axis=1, keepdims=True)
    return {"false": false.round(5).tolist(), "true": true.round(5).tolist()}


def roc_curves_by_area(group: Mapping[str, Any], classes: Sequence[str]) -> list[tuple[str, Curve]]:
    """Each class's name and ROC curve in one analysis, the smallest area first."""
    named = zip(classes, group["roc"], strict=True)
    curves = [(name, (roc["false"], roc["true"])) for name, roc in named if roc]
    return sorted(curves, key=lambda pair: float(np.trapezoid(y=pair[1][1], x=pair[1][0])))


def is_guessing(counts: Floats, hits: Floats) -> bool:
    """Whether guessing would reach this balanced accuracy on so many images, one time in twenty."""
    chance = 1 / len(counts)
    present = counts > 0
    deviation = math.sqrt(chance * (1 - chance) * np.sum(1 / counts[present])) / present.sum()
    return bool(np.mean(hits[present] / counts[present]) <= chance + _Z_ONE_SIDED * deviation)


def find_mixed_up(logs: Floats, labels: Indices, least: int) -> list[int]:
    """The classes whose labels look swapped, or all if the whole score is far under chance.

    Only classes with `least` images are tested.
    """
    from scipy.stats import binom  # slow to import

    classes = logs.shape[1]
    if classes > MOST_CLASSES:
        return []
    confusion = np.zeros((classes, classes), np.int64)
    np.add.at(confusion, (labels, logs.argmax(axis=1)), 1)
    counts, hits = confusion.sum(axis=1), confusion.diagonal()
    tested = np.flatnonzero(counts >= max(least, 1)).tolist()

    # A model that only leans to one class gets that class right, so both must go astray.
    pairs, swapped = list(combinations(tested, 2)), set[int]()
    for a, b in pairs:
        if 2 * confusion[a, b] > counts[a] and 2 * confusion[b, a] > counts[b]:
            right, wrong = hits[a] + hits[b], confusion[a, b] + confusion[b, a]
            if 2 * right < wrong and binom.cdf(right, right + wrong, 0.5) < _LEVEL / len(pairs):
                swapped |= {a, b}
    if swapped or len(tested) < 2:
        return sorted(swapped)
    is_each_low = (hits[tested] < counts[tested] / classes / 2).all()
    is_sure = binom.cdf(hits[tested].sum(), counts[tested].sum(), 1 / classes) < _LEVEL
    return tested if is_each_low and is_sure else []
