"""The analyses that need only predictions.

They are counts by class, the confusion matrix, ROC curves, swapped labels, temperature scaling with
its reliability diagram, and what a figure omits because a site hid its small counts.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.datasets.types import Indices
from fedcausal_app.diagnostics.sums import Floats, by_class, histogram, in_large_class
from fedcausal_app.evaluation.runs import Curve, FinishedRun

ODDS_EDGES = np.sinh(np.linspace(-7, 7, 299)) / 12  # of log-odds, finest where most errors lie
MOST_CLASSES = 100  # above it, the confusion matrix and the ROC histograms are too large to send
_Z_ONE_SIDED = 1.644854  # the normal distribution's 95% quantile
_LEVEL = 0.01  # of the test for swapped labels
TEMPERATURES = 2.0 ** (np.arange(-24, 25) / 8)  # the candidates
UNSCALED = int(np.argmin(abs(TEMPERATURES - 1)))  # the index of a temperature of 1
_BINS = 10


def error_sums(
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


def only_guesses(group: Mapping[str, Any] | None) -> bool:
    """`is_guessing` for the analysis of some images. Not if there is none, or it is all hidden."""
    if not group or not sum(group.get("counts", ())):
        return False
    return is_guessing(np.array(group["counts"]), np.array(group["hits"]))


def find_mixed_up(logs: Floats, labels: Indices, least: int) -> list[int]:
    """The classes whose labels look swapped, or all if the whole score is far under chance.

    Only classes with `least` images are tested, and no findings.
    """
    from scipy.stats import binom  # slow to import

    classes = logs.shape[1]
    if classes > MOST_CLASSES or labels.ndim > 1:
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


def calibration_sums(logs: Floats, labels: Indices, temperatures: Floats, least: int) -> Arrays:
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
    if "sides" in sums:
        return round(float(sums["sides"].sum(axis=1).max()))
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


class Omission(NamedTuple):
    """How many `images` and `errors` there were, and how many of them a figure shows.

    It shows fewer where a deployed site hid its small counts.
    """

    images: int
    errors: int
    shown_images: int
    shown_errors: int

    @property
    def error_rate(self) -> float:
        """The share of errors among all images, shown or not."""
        return self.errors / max(self.images, 1)

    @property
    def flatters(self) -> bool:
        """Whether the figure shows a lower error rate than the true one, or shows nothing."""
        has_lower_rate = self.shown_errors * self.images < self.errors * self.shown_images
        return has_lower_rate or not self.shown_images

    @property
    def text(self) -> str:
        """What is left out, to follow "leaves out". Empty if nothing is."""
        if self.shown_images >= self.images:
            return ""
        return (
            f"{self.images - self.shown_images:,} of the {self.images:,} images, with "
            f"{self.errors - self.shown_errors:,} of the {self.errors:,} errors"
        )


def omitted_by_class(group: Mapping[str, Any]) -> Omission:
    """What the figures that count by class leave out. `group` is the analysis of some images."""
    (all_images, all_errors), images = group["scored"], sum(group["counts"])
    return Omission(all_images, all_errors, images, images - sum(group["hits"]))


def omitted_from_calibration(group: Mapping[str, Any]) -> Omission:
    """What the reliability diagram leaves out."""
    counts, accuracies = group["calibrated"]["count"], group["calibrated"]["accuracy"]
    errors = sum(count * (1 - right) for count, right in zip(counts, accuracies, strict=True))
    return omitted_by_class(group)._replace(shown_images=sum(counts), shown_errors=round(errors))


def hidden_errors(runs: Sequence[FinishedRun]) -> int:
    """How many errors on the runs' headline tests are in classes that a site hid."""
    omissions = [omitted_by_class(group) for run in runs for group in run.headline_analyses]
    return sum(omission.errors - omission.shown_errors for omission in omissions)
