"""Scores of a multi-label task: of each finding, and their means.

`labels` are 1, 0 or `UNKNOWN` as (example, finding). What is unknown enters no score.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from fedcausal_app.datasets.types import UNKNOWN, Indices
from fedcausal_app.evaluation.intervals import Answers, class_rates, wilson_interval
from fedcausal_app.evaluation.metrics import (
    AUC_OF,
    LogProbabilities,
    Metrics,
    effective_counts,
    recalls_by_class,
)

RANKINGS = ("auc", "average_precision")
EVEN = math.log(0.5)  # the threshold of a model that treats present and absent alike
_DRAWS, _DRAWS_AT_ONCE = 1000, 50
_TINY = 1e-30


def answers_of(decided: Indices, labels: Indices, units: Indices) -> Answers:
    """An answer for each known finding of each example.

    Its label is 2n where finding n is absent, and 2n + 1 where it is present. The balanced accuracy
    over these labels is the mean of the findings' own.
    """
    rows, findings = np.nonzero(labels != UNKNOWN)
    truth = labels[rows, findings]
    return Answers(units[rows], 2 * findings + truth, decided[rows, findings] == truth)


def sides_of(labels: Indices) -> Indices:
    """How many examples lack each finding, and how many have it, as (finding, 2)."""
    return np.stack([(labels == side).sum(axis=0) for side in (0, 1)], axis=1)


def log_of_absence(logs: LogProbabilities) -> NDArray[np.float64]:
    """log(1 - p), from log p."""
    return np.asarray(np.log(-np.expm1(logs.astype(np.float64)).clip(max=-_TINY)))


def rankings(scores: NDArray[Any], truth: Indices, units: Indices, counts: Any) -> NDArray[Any]:
    """One finding's AUC and average precision, as (2, draw). NaN in a draw with only one side.

    `counts`, as (unit, draw), says how often each of the numbered `units` counts.
    """
    levels, places = np.unique(-scores, return_inverse=True)  # the highest first, with ties joined
    shape = len(levels), len(counts)
    absent, present = (
        csr_array(((truth == side).astype(float), (places, units)), shape) @ counts
        for side in (0, 1)
    )
    found, flagged = present.cumsum(axis=0), (present + absent).cumsum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        auc = (absent * (found - present / 2)).sum(axis=0) / (found[-1] * absent.sum(axis=0))
        precision = (present * found / flagged.clip(min=1)).sum(axis=0) / found[-1]
    return np.stack([auc, np.where(np.isnan(auc), np.nan, precision)])


def _overall(logs: LogProbabilities, labels: Indices, units: Indices, decided: Indices) -> Metrics:
    answers = answers_of(decided, labels, units)
    counts = np.bincount(answers.labels)
    recalls = np.bincount(answers.labels, answers.right)[counts > 0] / counts[counts > 0]
    hits, said = (((decided == 1) & among).sum(axis=0) for among in (labels == 1, labels >= 0))
    present = (labels == 1).sum(axis=0)
    f1 = (2 * hits / (present + said).clip(1))[present > 0]
    losses = -np.where(labels == 1, logs, log_of_absence(logs))[labels != UNKNOWN]
    return {
        "accuracy": float(answers.right.mean()),
        "balanced_accuracy": float(recalls.mean()),
        "macro_f1": float(f1.mean()) if len(f1) else 0.0,
        "loss": float(
            (np.bincount(answers.labels, losses)[counts > 0] / counts[counts > 0]).mean()
        ),
        "count": len(labels),
    } | effective_counts(answers.labels, answers.units)


def _without_small_findings(labels: Indices, least: int) -> Indices:
    """Or else a mean over findings, less those that are shown, would give the hidden ones."""
    is_small = sides_of(labels).min(axis=1) < least
    return labels if least == 1 or is_small.all() else np.where(is_small, UNKNOWN, labels)


def score_validation(
    logs: LogProbabilities, labels: Indices, units: Indices, least: int
) -> Metrics:
    """A source's scores, with each finding's recalls and AUC, for the server to average."""
    decided, findings = (logs >= EVEN).astype(np.int64), labels.shape[1]
    labels = _without_small_findings(labels, least)
    metrics, answers = _overall(logs, labels, units, decided), answers_of(decided, labels, units)
    metrics |= recalls_by_class(answers.labels, answers.right, 2 * findings, least)
    areas: Metrics = {f"{AUC_OF}{number}": None for number in range(findings)}
    for number in np.flatnonzero(sides_of(labels).min(axis=1) >= least):
        once = np.zeros(len(labels), np.int64), np.ones((1, 1))
        areas[f"{AUC_OF}{number}"] = float(
            rankings(logs[:, number], labels[:, number], *once)[0, 0]
        )
    return metrics | areas


def score_test(
    logs: LogProbabilities,
    labels: Indices,
    units: Indices,
    findings: Sequence[str],
    least: int = 1,
    decided: Indices | None = None,
) -> Metrics:
    """A test's scores, with each finding's under `findings`. The intervals resample the `units`.

    A finding needs `least` examples with it and as many without, to have scores or enter the mean
    AUC. Unless it is `decided` otherwise, a finding is present from a probability of a half.
    """
    decided = (logs >= EVEN).astype(np.int64) if decided is None else decided
    units, sides = np.unique(units, return_inverse=True)[1], sides_of(labels)
    metrics = _overall(logs, _without_small_findings(labels, least), units, decided)
    metrics |= dict.fromkeys(RANKINGS)
    if not len(shown := np.flatnonzero(sides.min(axis=1) >= least)):
        return metrics | {"findings": {}}
    drawn = np.concatenate(
        [
            np.stack([rankings(logs[:, n], labels[:, n], units, counts) for n in shown])
            for counts in _draws(units.max() + 1)
        ],
        axis=2,
    )
    by_finding = {}
    for number, its_draws in zip(shown.tolist(), drawn, strict=True):
        known = labels[:, number] != UNKNOWN
        answers = decided[known, number], labels[known, number], units[known]
        rates = class_rates(*answers, ["absent", "present"], least)["present"]
        ranked = _with_intervals(its_draws, sides[number].min())
        by_finding[findings[number]] = ranked | rates | {"known": int(known.sum())}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        means = _with_intervals(np.nanmean(drawn, axis=0), sides[shown].min(axis=1).sum())
    return metrics | means | {"findings": by_finding}


def _draws(units: int) -> Iterator[NDArray[Any]]:
    """How often each unit counts: first once, and then as in each bootstrap draw."""
    yield np.ones((units, 1))
    rng = np.random.default_rng(0)
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        yield rng.multinomial(units, np.full(units, 1 / units), _DRAWS_AT_ONCE).T


def _with_intervals(drawn: NDArray[Any], fewest: int) -> Metrics:
    metrics: Metrics = {}
    for name, (value, *others) in zip(RANKINGS, drawn.tolist(), strict=True):
        low, high = np.nanpercentile(others, [2.5, 97.5]).tolist()
        # Resampling cannot show errors that no example had. A wrong one costs half of its pairs.
        low = max(min(low, value - wilson_interval(0, fewest)[1] / 2), 0.0)
        metrics |= {name: min(value, 1.0), f"{name}_interval": [low, min(max(high, value), 1.0)]}
    return metrics


def with_findings_named(validation: Metrics, findings: Sequence[str]) -> Metrics:
    """Source validation's scores, with each finding's AUC under `findings`, as a test has them."""
    rest = {key: value for key, value in validation.items() if not key.startswith(AUC_OF)}
    areas = {name: validation.get(f"{AUC_OF}{number}") for number, name in enumerate(findings)}
    return rest | {"findings": {name: {"auc": x} for name, x in areas.items() if x is not None}}
