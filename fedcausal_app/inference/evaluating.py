"""A model's scores on labelled images, and their tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fedcausal_app.evaluation.clinical import RATES, class_rates, proportion
from fedcausal_app.evaluation.display import html_sentences, html_table
from fedcausal_app.evaluation.headline import TITLES, leading_metric, with_interval
from fedcausal_app.evaluation.metrics import auc, effective_counts, score
from fedcausal_app.evaluation.tables import metrics_grid
from fedcausal_app.inference.labelled import Labelled
from fedcausal_app.models.calibration import Calibration
from fedcausal_app.models.refit import Decision

Grid = list[list[str]]


class Evaluation(dict[str, Any]):
    """What `fedcausal evaluate --json` prints. A notebook shows it as tables."""

    def grids(self, name: str = "images") -> dict[str, Grid]:
        """Its tables, by title. `name` says what was scored."""
        lead = leading_metric([self["class_counts"].values()])
        name += ", adapted" if self["adapted"] else ""
        grids = {"": metrics_grid([(name, self)], lead)}
        grids["Each class against the rest, with 95% intervals"] = _rates(self["classes"], "Images")
        if self["by_patient"]:
            grids["The same, with one answer for each patient"] = _rates(
                self["by_patient"], "Patients"
            )
        return grids

    def sentences(self) -> list[str]:
        """What the tables do not show."""
        found = ["Predictive values hold only where the classes are as common as in these images."]
        if self["patients"]:
            found.append(f"The intervals allow for the images' {self['patients']:,} patients.")
        if sets := self["sets"]:
            found.append(
                f"{_with_interval(sets, 'coverage')} of the sets hold the true class. "
                f"They have {sets['mean_size']:.2f} classes on average."
            )
        return found

    def _repr_html_(self) -> str:
        tables = (html_table(grid, title) for title, grid in self.grids().items())
        return "".join(tables) + html_sentences(self.sentences())


def evaluation_of(
    images: Labelled, classes: Sequence[str], calibration: Calibration, decision: Decision
) -> Evaluation:
    """Score the images under the model's own rule for labels and sets."""
    logs, labels, units = images.log_probabilities, images.labels, images.units
    calibrated = calibration.soften(torch.from_numpy(logs))
    predicted = decision.labels(calibrated).numpy()
    found = Evaluation(
        score(logs, labels, predicted) | effective_counts(labels, units),
        auc=auc(logs, labels),
        class_counts=dict(
            zip(classes, np.bincount(labels, minlength=len(classes)).tolist(), strict=True)
        ),
        classes=class_rates(predicted, labels, units, classes),
        patients=None,
        by_patient=None,
        sets=None,
        adapted=images.is_adapted,
    )
    for metric in TITLES:
        found[f"{metric}_interval"] = list(with_interval(found, metric, [])[1:])
    if images.has_groups:
        # A patient with two findings is a case of each.
        cases, numbers = np.unique(np.stack([units, labels]), axis=1, return_inverse=True)
        sums = torch.zeros(cases.shape[1], len(classes))
        sums.index_add_(0, torch.from_numpy(numbers), calibrated.exp())
        answers = decision.labels((sums / sums.sum(dim=1, keepdim=True)).log()).numpy()
        found["patients"] = len(np.unique(units))
        found["by_patient"] = class_rates(answers, cases[1], cases[0], classes)
    if decision.least_plausible is not None:
        sets = decision.sets(calibrated).numpy()
        coverage, *interval = proportion(sets[np.arange(len(labels)), labels], units)
        size = float(sets.sum(axis=1).mean())
        found["sets"] = {"coverage": coverage, "coverage_interval": interval, "mean_size": size}
    return found


def _rates(classes: Mapping[str, Mapping[str, Any]], counted: str) -> Grid:
    rows = [
        [name, *(_with_interval(own, rate) for rate in RATES), f"{own['count']:,}"]
        for name, own in classes.items()
    ]
    return [["", *RATES.values(), counted], *rows]


def _with_interval(values: Mapping[str, Any], key: str) -> str:
    if values[key] is None:
        return "-"
    low, high = values[f"{key}_interval"]
    return f"{values[key]:.0%} ({100 * low:.0f}–{100 * high:.0f})"
