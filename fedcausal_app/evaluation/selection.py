"""Which round to keep. Only source validation scores ever reach this module."""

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


def is_better(candidate: Metrics, best: Metrics) -> bool:
    """Higher accuracy wins, then lower loss, then the earlier round."""

    def rank(metrics: Metrics) -> tuple[float, float]:
        return round(metrics["accuracy"], 12), -metrics["loss"]  # rounding error is no lead

    return rank(candidate) > rank(best)
