"""The sections that the sites' analyses give."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedcausal_app.evaluation.sums import MOST_CLASSES
from fedcausal_app.report import charts
from fedcausal_app.report.page import Section

Groups = Mapping[str, Mapping[str, Any]]  # for source validation and each test, its analysis
VALIDATION = "source validation"
_MOST_DETAILED, _MOST_CURVES, _MOST_BARS = 3, 10, 20


def groups_of(analysis: Mapping[str, Any]) -> Groups:
    found = {VALIDATION: analysis.get("validation")}
    found |= {f"test {name}": one for name, one in analysis.get("tests", {}).items()}
    return {name: one for name, one in found.items() if one and sum(one["counts"])}


def errors_section(groups: Groups, classes: Sequence[str]) -> Section:
    """Of the weakest few tests, or of source validation if there is none."""
    tests = [name for name in groups if name != VALIDATION] or list(groups)
    tests.sort(key=lambda name: sum(groups[name]["hits"]) / sum(groups[name]["counts"]))
    section = Section("Errors")
    if len(tests) > _MOST_DETAILED:
        section.note = f"The {_MOST_DETAILED} weakest tests. analysis.json has all of them."
    if groups and len(classes) > MOST_CLASSES:
        section.note = (
            f"There are no confusion matrices or ROC curves above {MOST_CLASSES} classes."
        )
    for name in (name for name in tests[:_MOST_DETAILED] if "confusion" in groups[name]):
        how = "Rows are the true classes and columns the predicted. Off the diagonal are errors."
        confusion = groups[name]["confusion"]
        section.charts.append(
            charts.heatmap(f"Confusion, {name}", how, classes, classes, confusion, True)
        )
        curves = zip(classes, groups[name]["roc"], strict=True)
        series = {label: (one["false"], one["true"]) for label, one in curves if one}
        if series:
            how = "One class against the rest. The nearer the top left corner, the better it ranks."
            how += charts.cut_note(_MOST_CURVES, len(series), "classes, the weakest,")
            areas = {label: np.trapezoid(true, false) for label, (false, true) in series.items()}
            series = {
                label: series[label]
                for label in sorted(areas, key=areas.__getitem__)[:_MOST_CURVES]
            }
            axes = "False positives", "True positives"
            section.charts.append(
                charts.lines(f"ROC curves, {name}", how, series, *axes, "xy", True)
            )

    calibrations = {
        f"{name} ({groups[name]['calibrated']['error']:.1%})": groups[name]["calibrated"]
        for name in dict.fromkeys([VALIDATION, *tests[:_MOST_DETAILED]])
        if name in groups
    }
    if series := {name: (one["confidence"], one["accuracy"]) for name, one in calibrations.items()}:
        how = "Below the diagonal, the confidence is too high. In brackets is the mean gap."
        section.charts.append(
            charts.lines("Calibration", how, series, "Confidence", "Accuracy", "xy", True)
        )
    return section


def causes_section(groups: Groups, analysis: Mapping[str, Any]) -> Section:
    note = charts.cut_note(_MOST_BARS, len(groups), "groups of images").strip()
    section = Section("What the model relies on", note=note)
    groups = dict(list(groups.items())[:_MOST_BARS])

    def add(title: str, how: str, values: Any, unit: str, percent: bool = True) -> None:
        known = {name: {k: v for k, v in one.items() if v is not None} for name, one in values}
        if known := {name: one for name, one in known.items() if one}:
            section.charts.append(charts.bars(title, how, known, unit, percent))

    def single(key: str) -> Any:
        return ((name, {key: one.get(key)}) for name, one in groups.items())

    how = "How often the prediction changes when only colour and texture do. Lower is sturdier."
    add("Shortcut score", how, single("shortcut"), "Predictions changed")
    how = "The share of images that the model flags as unlike any source's. At a source it is 1%."
    add("Unfamiliar images", how, single("unfamiliar"), "Images flagged")
    how = "How well one feature separates the classes, on average. Higher is better."
    if any("kept" in one["fisher"] for one in groups.values()):
        how += " If the mask finds what matters, kept features score above inactive ones."
    fisher = ((name, one["fisher"]) for name, one in groups.items())
    add("Fisher score", how, fisher, "Variance between classes / within", False)
    how = "The mean absolute correlation between features. At 1 they all say the same."
    add("Feature redundancy", how, single("redundancy"), "Redundancy", False)
    if overlap := analysis.get("overlap"):
        how = "The cosine between sites' mean masks. Near 1, they keep the same features."
        names = overlap["names"]
        section.charts.append(charts.heatmap("Mask overlap", how, names, names, overlap["cosines"]))
    probes = analysis.get("probes", {})
    rows = {"s": "s, content", "z": "z, style", "c": "c, concept", "guessing": "guessing"}
    how = (
        "A linear probe's accuracy on held-out source images. If the model disentangles, the site "
        "can be read from z alone, and the class from s and c alone."
    )
    values = (
        (text, {kind: one.get(key) for kind, one in probes.items()}) for key, text in rows.items()
    )
    add("What s, z and c reveal", how, values, "Accuracy")
    return section
