"""A model's scores on labelled images, and their tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch

from fedcausal_app.common.names import unit_of
from fedcausal_app.evaluation.headline import TITLES, leading_metric, with_interval
from fedcausal_app.evaluation.intervals import RATES, class_rates, proportion
from fedcausal_app.evaluation.metrics import auc, effective_counts, score
from fedcausal_app.evaluation.multi_label import RANKINGS, score_test
from fedcausal_app.evaluation.tables import (
    FINDINGS_METRICS,
    findings_grid,
    html_sentences,
    html_table,
    percent,
    score_grid,
    with_interval_text,
)
from fedcausal_app.inference.labelled_images import LabelledOutputs
from fedcausal_app.models.calibration import Calibration
from fedcausal_app.models.refit import Decision

_MOST_COLUMNS = 4  # of classes, in a table of subgroups


class Evaluation(dict[str, Any]):
    """What `fedcausal evaluate --json` prints. A notebook shows it as tables."""

    def grids(self, name: str = "images") -> dict[str, list[list[str]]]:
        """Its tables, by title. `name` says what was scored."""
        if "findings" in self:
            return self._grids_of_findings(name)
        lead, units = leading_metric([self["class_counts"].values()]), self._units
        name += ", adapted" if self["adapted"] else ""
        grids = {"": score_grid([(name, self)], lead, task=self["task"])}
        grids["Each class against the rest, with 95% intervals"] = _rates(self["classes"], units)
        if by_patient := self["by_patient"]:
            grids["The same, with one answer for each patient"] = _rates(by_patient, "Patients")
        for column, subgroups in self.get("by", {}).items():
            grids[f"By {column}, with 95% intervals"] = grid_of_groups(subgroups)
        return grids

    @property
    def _units(self) -> str:
        return f"{unit_of(self['task']).title()}s"

    def _grids_of_findings(self, name: str) -> dict[str, list[list[str]]]:
        grids = {"": score_grid([(name, self)], task=self["task"])}
        grids["Each finding, with 95% intervals"] = findings_grid(self)
        for column, subgroups in self.get("by", {}).items():
            rows = [
                [
                    value,
                    *(with_interval_text(scores, key) for key in RANKINGS),
                    _count(scores.get("count")),
                ]
                for value, scores in subgroups.items()
            ]
            header = ["", *(FINDINGS_METRICS[key] for key in RANKINGS), self._units]
            grids[f"By {column}, with 95% intervals"] = [header, *rows]
        return grids

    def sentences(self) -> list[str]:
        """What the tables do not show."""
        sentences = [
            "Predictive values hold only where the classes are as common as in these images."
        ]
        if self["patients"]:
            sentences.append(f"The intervals allow for the images' {self['patients']:,} patients.")
        if sets := self["sets"]:
            sentences.append(
                f"{with_interval_text(sets, 'coverage')} of the sets hold the true class. "
                f"They have {sets['mean_size']:.2f} classes on average."
            )
        return sentences

    def _repr_html_(self) -> str:
        tables = (html_table(grid, title) for title, grid in self.grids().items())
        return "".join(tables) + html_sentences(self.sentences())


class SiteEvaluations(Evaluation):
    """What `fedcausal evaluate --engine --json` prints."""

    @classmethod
    def of(cls, found: Mapping[str, Any]) -> Self:
        """From each site's evaluation under `sites`. It adds the scores of all images together."""
        counts: Counter[str] = Counter()
        hits: Counter[str] = Counter()
        for site in found["sites"].values():
            for name, rates in site["classes"].items():
                counts[name] += rates["count"]
                hits[name] += round(rates["count"] * (rates["sensitivity"] or 0))
        return cls(
            accuracy=hits.total() / counts.total(),
            balanced_accuracy=fmean(hits[name] / count for name, count in (+counts).items()),
            count=counts.total(),
            class_counts=dict(counts),
            **found,
        )

    def grids(self, name: str = "images") -> dict[str, list[list[str]]]:
        return {"Each site, with 95% intervals": grid_of_groups(self["sites"])}

    def sentences(self) -> list[str]:
        text = "On all {count:,} images: accuracy {accuracy:.1%}, balanced {balanced_accuracy:.1%}."
        sentences = [text.format(**self)]
        for name, site in self["sites"].items():
            if site["images"] == "validation":
                sentences.append(f"{name} took part, so only its validation images count.")
            elif site["images"] != "new":
                sentences.append(
                    f"{name} took part, and has no list of the images that trained. If they are "
                    "among these, it scores too high."
                )
            if site["omits_small_classes"]:
                sentences.append(f"{name} left out classes with too few images to report.")
        return [*sentences, *self["declined"].values()]


def evaluation_of(
    images: LabelledOutputs,
    classes: Sequence[str],
    calibration: Calibration,
    decision: Decision,
    least: int = 1,
) -> Evaluation:
    """Score the images under the model's own rule for labels and sets.

    A class's count or rate of under `least` images or patients is `None`.
    """
    logs, labels, units = images.log_probabilities, images.labels, images.units
    calibrated = calibration.soften(torch.from_numpy(logs))
    predicted = decision.labels(calibrated).numpy()
    common: dict[str, Any] = {
        "task": calibration.task.name,
        "sets": None,
        "adapted": images.is_adapted,
    }
    common["patients"] = len(np.unique(units)) if images.has_groups else None
    if calibration.task.is_multi_label:
        scores = score_test(calibrated.numpy(), labels, units, classes, least, predicted)
        return Evaluation(scores | common)
    rates = class_rates(predicted, labels, units, classes, least)
    evaluation = Evaluation(
        score(logs, labels, predicted) | effective_counts(labels, units) | common,
        auc=auc(logs, labels),
        class_counts={name: rates[name]["count"] for name in classes},
        classes=rates,
        by_patient=None,
    )
    for metric in TITLES:
        evaluation[f"{metric}_interval"] = list(with_interval(evaluation, metric)[1:])
    if images.has_groups:
        # A patient with two findings is a case of each.
        cases, numbers = np.unique(np.stack([units, labels]), axis=1, return_inverse=True)
        sums = torch.zeros(cases.shape[1], len(classes))
        sums.index_add_(0, torch.from_numpy(numbers), calibrated.exp())
        answers = decision.labels((sums / sums.sum(dim=1, keepdim=True)).log()).numpy()
        evaluation["by_patient"] = class_rates(answers, cases[1], cases[0], classes, least)
    if decision.least_plausible is not None:
        sets = decision.sets(calibrated).numpy()
        coverage, *interval = proportion(sets[np.arange(len(labels)), labels], units)
        size = float(sets.sum(axis=1).mean())
        evaluation["sets"] = {
            "coverage": coverage,
            "coverage_interval": interval,
            "mean_size": size,
        }
    return evaluation


def grid_of_groups(groups: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """A line for each subgroup's or site's evaluation."""
    shown = [scores for scores in groups.values() if "classes" in scores]
    classes = list(shown[0]["classes"])[:_MOST_COLUMNS] if shown else []
    grid = [["", *TITLES.values(), "AUC", *(f"Finds {name}" for name in classes), "Images"]]
    for name, scores in groups.items():
        if "classes" not in scores:
            grid.append([name, *["-"] * (len(grid[0]) - 2), _count(None)])
            continue
        found = [with_interval_text(scores["classes"][each], "sensitivity") for each in classes]
        overall = [*(with_interval_text(scores, key) for key in TITLES), percent(scores["auc"])]
        grid.append([name, *overall, *found, _count(scores["count"])])
    return grid


def _count(count: int | None) -> str:
    return "too few" if count is None else f"{count:,}"


def _rates(classes: Mapping[str, Mapping[str, Any]], unit: str) -> list[list[str]]:
    rows = [
        [name, *(with_interval_text(rates, rate) for rate in RATES), _count(rates["count"])]
        for name, rates in classes.items()
    ]
    return [["", *RATES.values(), unit], *rows]
