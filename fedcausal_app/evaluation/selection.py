"""Which round and settings to keep. Only source validation scores ever reach this module."""

from collections.abc import Iterable
from statistics import fmean

from fedcausal_app.evaluation.metrics import AUC_OF, COUNTS, RECALL, Metrics

# For each value of `select-by`, its score in words.
SCORE_NAMES = {
    "auto": "balanced accuracy",
    "balanced": "balanced accuracy",
    "accuracy": "accuracy",
    "auc": "AUC",
    "minority": "mean of accuracy and the minority's",
}


def mean_over_sites(scores: Iterable[Metrics]) -> Metrics:
    """The unweighted mean of the sites' scores, and the total of their counts.

    Given their recalls, the balanced accuracy averages each class over the sites first. A site that
    lacks a class then cannot lift it.
    """
    by_name: dict[str, list[float]] = {}
    for metrics in scores:
        for name, value in metrics.items():
            if isinstance(value, int | float):  # a site with one class has no AUC
                by_name.setdefault(name, []).append(value)
    means = {name: (sum if name in COUNTS else fmean)(values) for name, values in by_name.items()}
    if recalls := [value for name, value in means.items() if name.startswith(RECALL)]:
        means["balanced_accuracy"] = round(fmean(recalls), 12)
    if areas := [value for name, value in means.items() if name.startswith(AUC_OF)]:
        means["auc"] = fmean(areas)
    return without_recalls(means)


def without_recalls(scores: Metrics) -> Metrics:
    """The scores as they are logged."""
    return {name: value for name, value in scores.items() if not name.startswith(RECALL)}


def selection_score(metrics: Metrics, by: str) -> float:
    """The score that the setting `select-by` names."""
    accuracy = float(metrics["accuracy"])
    if by == "accuracy":
        return accuracy
    if by == "minority":  # sources whose shortcut always holds have none
        return (accuracy + float(metrics.get("minority_accuracy", accuracy))) / 2
    if by == "auc" and "auc" in metrics:
        return float(metrics["auc"])
    return float(metrics["balanced_accuracy"])


def rank(metrics: Metrics, by: str = "accuracy") -> tuple[float, float]:
    """A sort key: the higher score wins, then the lower loss. `by` is `select-by`."""
    return round(selection_score(metrics, by), 12), -metrics["loss"]  # float error must not win


def is_better(candidate: Metrics, best: Metrics, by: str = "accuracy") -> bool:
    """Whether `candidate` ranks strictly higher, so that a tie goes to the earlier round."""
    return rank(candidate, by) > rank(best, by)
