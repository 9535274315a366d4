"""The analyses of a multi-label model's predictions: ROC curves, prevalence and temperature."""

from typing import Any

import numpy as np

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.datasets.types import UNKNOWN, Indices
from fedcausal_app.diagnostics.predictions import ODDS_EDGES, roc_curve
from fedcausal_app.diagnostics.sums import Floats, histogram
from fedcausal_app.evaluation.multi_label import log_of_absence, sides_of


def finding_sums(logs: Floats, labels: Indices, temperatures: Floats, least: int) -> Arrays:
    """A site's sums, which leave out each finding that has under `least` examples on a side.

    `sides` counts the examples without and with each finding, and `odds` has histograms of the
    log-odds of those with and without. `losses` is as in `calibration_sums`, with sides balanced.
    """
    sides = sides_of(labels)
    is_small = ((sides > 0) & (sides < least)).any(axis=1)
    labels = np.where(is_small, UNKNOWN, labels)
    sides, odds = sides_of(labels), logs - log_of_absence(logs)
    histograms = [
        [histogram(its_odds[its_labels == side], ODDS_EDGES, least) for side in (1, 0)]
        for its_odds, its_labels in zip(odds.T, labels.T, strict=True)
    ]
    rows, findings = np.nonzero(labels != UNKNOWN)
    truth = labels[rows, findings]
    margins, weights = odds[rows, findings] * (2 * truth - 1), 1 / sides[findings, truth]
    losses = []
    for temperature in temperatures:
        right, wrong = (weights @ np.logaddexp(0, s * margins / temperature) for s in (-1, 1))
        losses.append([right, (right + wrong) / 2])
    return {"sides": sides, "odds": np.array(histograms), "losses": np.array(losses)}


def prevalence_of(sums: Arrays) -> tuple[float, ...]:
    """Each finding's share. Half an example more on each side keeps it from 0 and 1."""
    return tuple(((sums["sides"][:, 1] + 0.5) / (sums["sides"].sum(axis=1) + 1)).tolist())


def summarise_findings(sums: Arrays) -> dict[str, Any]:
    """Each finding's `sides` and `roc`."""
    sides = sums["sides"].round().astype(int).tolist()
    return {"sides": sides, "roc": [roc_curve(odds) for odds in sums["odds"]]}
