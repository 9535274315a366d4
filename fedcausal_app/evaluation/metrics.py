"""Scores of one set of predictions. Each is a fraction from 0 to 1, except the loss."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from fedcausal_app.datasets.types import Indices, Split

Metrics = dict[str, Any]
LogProbabilities = NDArray[np.float32]
RECALL, AUC_OF = "recall of ", "auc of "  # and the number of a class or a finding
# By score, the key of its effective sample size.
EFFECTIVE = {"accuracy": "effective_count", "balanced_accuracy": "balanced_effective_count"}
COUNTS = ("count", *EFFECTIVE.values())
_VALUES_AT_ONCE = 2**20


def score(
    log_probabilities: LogProbabilities, labels: Indices, predicted: Indices | None = None
) -> Metrics:
    """Accuracy, balanced accuracy, macro-F1, mean cross-entropy and the count of images.

    Means over classes cover only the classes that occur in `labels`. Unless it is `predicted`
    otherwise, an image gets its likeliest class.
    """
    from sklearn.metrics import precision_recall_fscore_support  # slow to import

    if predicted is None:
        predicted = log_probabilities.argmax(axis=1)
    _, recall, f1, _ = precision_recall_fscore_support(
        labels, predicted, labels=np.unique(labels), average="macro", zero_division=0
    )
    return {
        "accuracy": float(np.mean(predicted == labels)),
        "balanced_accuracy": float(recall),
        "macro_f1": float(f1),
        "loss": float(-log_probabilities[np.arange(len(labels)), labels].mean(dtype=np.float64)),
        "count": len(labels),
    }


def auc(log_probabilities: LogProbabilities, labels: Indices) -> float | None:
    """The mean one-against-rest area under the ROC curve; `None` if only one class occurs."""
    from scipy.stats import mannwhitneyu  # slow to import

    present = np.unique(labels)
    if len(present) < 2:
        return None
    odds, areas = _log_odds(log_probabilities), []
    for label in present:  # the area is the Mann-Whitney U per pair: quicker than `roc_auc_score`
        sides = labels == label, labels != label
        positives, negatives = (np.sort(odds[side, label]).astype(np.float64) for side in sides)
        u = mannwhitneyu(positives, negatives, method="asymptotic")[0]
        areas.append(u / len(positives) / len(negatives))
    return float(np.mean(areas))


def _log_odds(log_probabilities: LogProbabilities) -> NDArray[Any]:
    """Each class's log-odds, which still rank predictions whose probabilities round to 1."""
    odds = np.empty(log_probabilities.shape, log_probabilities.dtype, order="F")
    step = max(_VALUES_AT_ONCE // log_probabilities.shape[1], 1)
    for start in range(0, len(odds), step):
        logs = log_probabilities[start : start + step].astype(np.float64)
        top = np.arange(len(logs)), logs.argmax(axis=1)
        others = logs.copy()
        others[top] = -np.inf
        rest = np.log1p(-np.exp(others))  # exact enough, as only the top class can be near 1
        rest[top] = logsumexp(others, axis=1)
        odds[start : start + step] = logs - rest
    return odds


def effective_size(weights: NDArray[Any]) -> float:
    """Kish's effective sample size, of independent units with these weights."""
    return float(weights.sum() ** 2 / (weights @ weights))


def effective_counts(labels: Indices, units: Indices | None) -> Metrics:
    """The `effective_size` of each accuracy, in which a patient's images count as one."""
    numbers = np.arange(len(labels)) if units is None else np.unique(units, return_inverse=True)[1]
    by_unit = np.bincount(numbers), np.bincount(numbers, 1 / np.bincount(labels)[labels])
    sizes = (round(effective_size(weights), 3) for weights in by_unit)
    return dict(zip(EFFECTIVE.values(), sizes, strict=True))


def score_validation(
    log_probabilities: LogProbabilities, split: Split, by: str, least: int = 1
) -> Metrics:
    """`score_split`, and each class's recall, from which the server gets the balanced accuracy."""
    right, classes = log_probabilities.argmax(axis=1) == split.labels, log_probabilities.shape[1]
    recalls = recalls_by_class(split.labels, right, classes, least)
    return score_split(log_probabilities, split, by) | recalls


def recalls_by_class(
    labels: Indices, right: NDArray[np.bool_], classes: int, least: int
) -> Metrics:
    """Each class's recall. If one has under `least` images, their mean stands in for each."""
    counts = np.bincount(labels, minlength=classes)
    recalls = np.bincount(labels, right, classes) / counts.clip(1)
    if counts[counts > 0].min() < least:
        recalls[:] = recalls[counts > 0].mean()
    return {f"{RECALL}{n}": float(recalls[n]) if counts[n] else None for n in range(classes)}


def score_split(log_probabilities: LogProbabilities, split: Split, by: str = "") -> Metrics:
    """`score`, plus the accuracies on a benchmark's subsets, and the AUC if `by` is "auc"."""
    metrics = score(log_probabilities, split.labels) | effective_counts(split.labels, split.units)
    if by == "auc" and (area := auc(log_probabilities, split.labels)) is not None:
        metrics["auc"] = area
    correct = log_probabilities.argmax(axis=1) == split.labels
    if by_subset := [float(correct[subset].mean()) for subset in split.subsets if subset.any()]:
        metrics["worst_accuracy"] = min(by_subset)
    for name, mask in (("minority_accuracy", split.minority), ("novel_accuracy", split.novel)):
        if mask is not None and mask.any():
            metrics[name] = float(correct[mask].mean())
    return metrics
