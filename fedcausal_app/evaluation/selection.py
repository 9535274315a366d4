"""Which round and settings to keep. Only source validation scores ever reach this module."""

from collections.abc import Iterable
from statistics import fmean

from fedcausal_app.evaluation.metrics import Metrics


def mean_over_sites(scores: Iterable[Metrics]) -> Metrics:
    """Each site counts once, whatever its size. `count` is the total."""
    by_name: dict[str, list[float]] = {}
    for metrics in scores:
        for name, value in metrics.items():
            by_name.setdefault(name, []).append(value)
    return {name: (sum if name == "count" else fmean)(values) for name, values in by_name.items()}


def rank(metrics: Metrics, by: str = "accuracy") -> tuple[float, float]:
    """A higher score wins, then a lower loss. `by` is the setting `select-by`."""
    score = metrics["accuracy"]
    if by == "minority":  # sources whose shortcut always holds have none
        score = (score + metrics.get("minority_accuracy", score)) / 2
    return round(score, 12), -metrics["loss"]  # rounding error is no lead


def is_better(candidate: Metrics, best: Metrics, by: str = "accuracy") -> bool:
    """A tie goes to the earlier round."""
    return rank(candidate, by) > rank(best, by)
