"""The sections that the sites' analyses give."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedcausal_app.diagnostics.sums import MOST_CLASSES
from fedcausal_app.report import charts, omissions
from fedcausal_app.report.page import Section

Groups = Mapping[str, Mapping[str, Any]]  # for source validation and each test, its analysis
VALIDATION = "source validation"
_MOST_DETAILED, _MOST_CURVES, _MOST_BARS = 3, 10, 20


def groups_of(analysis: Mapping[str, Any]) -> Groups:
    found = {VALIDATION: analysis.get("validation")}
    found |= {f"test {name}": one for name, one in analysis.get("tests", {}).items()}
    return {name: one for name, one in found.items() if one}


def errors_section(groups: Groups, classes: Sequence[str]) -> Section:
    """Of the weakest few tests, or of source validation if there is none."""
    tests = [name for name in groups if name != VALIDATION] or list(groups)
    omitted = {name: omissions.by_class(group) for name, group in groups.items()}
    tests.sort(key=lambda name: -omitted[name].errors / max(omitted[name].images, 1))
    section, notes = Section("Errors"), []
    if len(tests) > _MOST_DETAILED:
        notes.append(f"The {_MOST_DETAILED} weakest tests. analysis.json has all of them.")
    if groups and len(classes) > MOST_CLASSES:
        notes.append(f"There are no confusion matrices or ROC curves above {MOST_CLASSES} classes.")
    for name in (name for name in tests[:_MOST_DETAILED] if "confusion" in groups[name]):
        if omitted[name].flatters:
            notes.append(_withheld(f"The confusion matrix and ROC curves of {name}", omitted[name]))
        else:
            section.charts += _charts_by_class(name, groups[name], classes, omitted[name])

    series, how = {}, "Below the diagonal, the confidence is too high. In brackets is the mean gap."
    for name in dict.fromkeys(
        one for one in [VALIDATION, *tests[:_MOST_DETAILED]] if one in groups
    ):
        omission, bins = omissions.of_calibration(groups[name]), groups[name]["calibrated"]
        if omission.flatters:
            notes.append(_withheld(f"The calibration of {name}", omission))
        else:
            series[f"{name} ({bins['error']:.1%})"] = bins["confidence"], bins["accuracy"]
            how += f" Of {name} it leaves out {omission.text}." if omission.text else ""
    if series:
        section.charts.append(
            charts.lines("Calibration", how, series, "Confidence", "Accuracy", "xy", True)
        )
    section.note = " ".join(notes)
    return section


def _withheld(figure: str, omission: omissions.Omission) -> str:
    return f"{figure}: withheld, since hiding small counts would leave out {omission.text}."


def _charts_by_class(
    name: str, group: Mapping[str, Any], classes: Sequence[str], omission: omissions.Omission
) -> Iterator[charts.Chart]:
    left_out = f" Hiding small counts leaves out {omission.text}." if omission.text else ""
    how = "Rows are the true classes and columns the predicted. Off the diagonal are errors."
    confusion = group["confusion"]
    yield charts.heatmap(f"Confusion, {name}", how + left_out, classes, classes, confusion, True)
    curves = zip(classes, group["roc"], strict=True)
    if series := {label: (one["false"], one["true"]) for label, one in curves if one}:
        how = "One class against the rest. The nearer the top left corner, the better it ranks."
        how += charts.cut_note(_MOST_CURVES, len(series), "classes, the weakest,") + left_out
        areas = {label: np.trapezoid(true, false) for label, (false, true) in series.items()}
        weakest = sorted(areas, key=areas.__getitem__)[:_MOST_CURVES]
        axes = "False positives", "True positives"
        shown = {label: series[label] for label in weakest}
        yield charts.lines(f"ROC curves, {name}", how, shown, *axes, "xy", True)


def causes_section(groups: Groups, analysis: Mapping[str, Any]) -> Section:
    note = charts.cut_note(_MOST_BARS, len(groups), "groups of images")
    groups = dict(list(groups.items())[:_MOST_BARS])
    for name, group in groups.items():
        if left_out := omissions.by_class(group).text:
            note += f" The figures of the features of {name} leave out {left_out}."
    section = Section("What the model relies on", note=note.strip())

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
