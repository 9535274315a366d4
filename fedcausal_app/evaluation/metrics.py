"""Scores of one set of predictions. Each is a fraction from 0 to 1, except the loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from fedcausal_app.datasets.types import Indices, Split

Metrics = dict[str, Any]
LogProbabilities = NDArray[np.float32]
_VALUES_AT_ONCE = 2**20


def score(log_probabilities: LogProbabilities, labels: Indices) -> Metrics:
    """Means over classes cover the classes that occur in `labels`."""
    predicted = log_probabilities.argmax(axis=1)
    classes = log_probabilities.shape[1]
    hits, actual, claimed = (
        np.bincount(values, minlength=classes)
        for values in (labels[predicted == labels], labels, predicted)
    )
    present = actual > 0
    return {
        "accuracy": float(hits.sum() / len(labels)),
        "balanced_accuracy": float(np.mean(hits[present] / actual[present])),
        "macro_f1": float(np.mean(2 * hits[present] / (actual + claimed)[present])),
        "loss": float(-log_probabilities[np.arange(len(labels)), labels].mean(dtype=np.float64)),
        "count": len(labels),
    }


def auc(log_probabilities: LogProbabilities, labels: Indices) -> float | None:
    """The mean one-against-rest area under the ROC curve; `None` if only one class occurs."""
    present = np.unique(labels)
    if len(present) < 2:
        return None

    odds = _log_odds(log_probabilities)
    return float(np.mean([_area(odds[:, c], labels == c) for c in present]))


def _log_odds(log_probabilities: LogProbabilities) -> NDArray[Any]:
    """Of each class against the rest. Confident probabilities all round to 1; their odds do not."""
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


def _area(scores: NDArray[Any], is_positive: NDArray[np.bool_]) -> float:
    """The share of pairs in which the positive scores higher. A tie counts half."""
    negatives, positives = np.sort(scores[~is_positive]), scores[is_positive]
    below = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / (2 * len(negatives)))


def score_split(log_probabilities: LogProbabilities, split: Split, by: str = "") -> Metrics:
    """`score`, the accuracy on the groups that a benchmark marks, and any AUC to select `by`."""
    metrics = score(log_probabilities, split.labels)
    if by == "auc" and (area := auc(log_probabilities, split.labels)) is not None:
        metrics["auc"] = area
    correct = log_probabilities.argmax(axis=1) == split.labels
    if by_subset := [float(correct[subset].mean()) for subset in split.subsets if subset.any()]:
        metrics["worst_accuracy"] = min(by_subset)
    for name, mask in (("minority_accuracy", split.minority), ("novel_accuracy", split.novel)):
        if mask is not None and mask.any():
            metrics[name] = float(correct[mask].mean())
    return metrics


def unseen_tests(result: Mapping[str, Any], source_p: Sequence[float]) -> list[str]:
    """The names of a run's tests whose images are unlike its sources'."""
    return [
        one for one in result["tests"] if not is_in_distribution(one, source_p, result["sites"])
    ]


def is_in_distribution(test: str, source_p: Sequence[float], sites: Mapping[str, Any]) -> bool:
    """Whether a test's images are of a kind that the sources had. `sites` is a result's."""
    if test not in sites:  # one of a benchmark's p
        return float(test.removeprefix("p=")) >= min(source_p)
    domain = sites[test]["domain"]
    return any(one["role"] == "source" and one["domain"] == domain for one in sites.values())
