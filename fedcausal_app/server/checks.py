"""Checks on what a site sends, before any of it touches the model. Each says the fault."""

from collections import Counter
from collections.abc import Container, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.evaluation.metrics import AUC_OF, COUNTS, RECALL
from fedcausal_app.evaluation.multi_label import RANKINGS

K = TypeVar("K")
ArrayLayout = frozenset[tuple[str, str, tuple[int, ...]]]
NOT_FINITE = "is not finite"
_SCORES = ("accuracy", "loss", "count", "balanced_accuracy")


def layout_of(arrays: Arrays) -> ArrayLayout:
    """The arrays' names, dtypes and shapes."""
    return frozenset((name, array.dtype.name, array.shape) for name, array in arrays.items())


def fault_in_layout(weights: Arrays, expected: Arrays, optional: Container[str] = ()) -> str | None:
    """A name, dtype or shape that is not as `expected`. The `optional` names may be missing."""
    expected = {n: array for n, array in expected.items() if n in weights or n not in optional}
    if difference := layout_of(weights) ^ layout_of(expected):
        return f"its weights are another model's: see {min(difference)}"
    return None


def fault_in_values(arrays: Arrays) -> str | None:
    """A value that is not real, not finite, or a negative variance."""
    for name, array in arrays.items():
        if array.dtype.kind not in "fiub":
            return f"{name!r} holds no real numbers"
        if not np.isfinite(array).all():
            return f"{name!r} {NOT_FINITE}"
        if name.endswith("running_var") and (array < 0).any():
            return f"{name!r} is a negative variance"
    return None


def fault_in_metrics(metrics: Mapping[str, Any]) -> str | None:
    """A metric that is no finite number."""
    for name, value in metrics.items():
        if type(value) not in (int, float):
            return f"the metric {name!r} is not a number"
        if not abs(value) <= 1e300:  # NaN too
            return f"the metric {name!r} {NOT_FINITE}"
    return None


def fault_in_scores(scores: Mapping[str, Any] | None, is_test: bool = False) -> str | None:
    """A score that is missing or impossible. All but the loss and the counts are fractions."""
    if scores is None:
        return "its scores are missing"
    # A test of one class has no ranking, and a source no score of a class that it lacks.
    optional = RANKINGS if is_test else (RECALL, AUC_OF)
    scores = {k: v for k, v in scores.items() if not (v is None and k.startswith(optional))}
    if fault := fault_in_metrics(scores):
        return fault
    for name in _SCORES:
        if name not in scores:
            return f"the score {name!r} is missing"
    for name, value in scores.items():
        if value < 0 or (value > 1 and name not in ("loss", *COUNTS)):
            return f"the score {name!r} is out of range"
    return None


def odd_ones_out(layouts: Mapping[K, Hashable], usual: Hashable = None) -> list[K]:
    """The sites whose arrays are not shaped as most sites' are, or else as is `usual`."""
    counts = Counter(layouts.values())
    if 2 * max(counts.values(), default=0) <= len(layouts):
        return [site for site, layout in layouts.items() if layout != usual]
    return [site for site, layout in layouts.items() if 2 * counts[layout] <= len(layouts)]
