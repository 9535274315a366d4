"""The sections "Errors", "What the model relies on" and "Images"."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedcausal_app.diagnostics.features import LATENTS
from fedcausal_app.diagnostics.images import MOST_MAPPED, Pictures
from fedcausal_app.diagnostics.predictions import (
    MOST_CLASSES,
    Omission,
    omitted_by_class,
    omitted_from_calibration,
    roc_curves_by_area,
)
from fedcausal_app.report import charts
from fedcausal_app.report.page import Section

Analyses = Mapping[str, Mapping[str, Any]]  # for source validation and each test, its analysis
VALIDATION = "source validation"
_MOST_DETAILED, _MOST_CURVES, _MOST_BARS = 3, 10, 20
SHORTCUT_HOW = "How often a prediction changes when only colour and texture do. Lower is better."
_NOTE = "These figures show real images. Share this page only with those who may see them."


def groups_of(analysis: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The analysis of source validation and of each test, by its name on the page."""
    groups = {VALIDATION: analysis["validation"]}
    groups |= {f"test {name}": group for name, group in analysis["tests"].items()}
    return {name: group for name, group in groups.items() if group}


def errors_section(groups: Analyses, classes: Sequence[str]) -> Section:
    """Confusion, ROC and calibration of the weakest few tests, or else of source validation."""
    tests = [name for name in groups if name != VALIDATION] or list(groups)
    omitted = {name: omitted_by_class(group) for name, group in groups.items()}
    tests.sort(key=lambda name: omitted[name].error_rate, reverse=True)
    section = Section("Errors")
    notes = []
    if len(tests) > _MOST_DETAILED:
        notes.append(f"These are the {_MOST_DETAILED} weakest tests. analysis.json has them all.")
    if groups and len(classes) > MOST_CLASSES:
        notes.append(f"There are no confusion matrices or ROC curves above {MOST_CLASSES} classes.")
    for name in (name for name in tests[:_MOST_DETAILED] if "confusion" in groups[name]):
        if omitted[name].flatters:
            notes.append(_withheld(f"The confusion matrix and ROC curves of {name}", omitted[name]))
        else:
            section.charts += _charts_by_class(name, groups[name], classes, omitted[name])

    series = {}
    how = "Below the diagonal, the model is overconfident. The legend gives the calibration error."
    shown = [VALIDATION] if VALIDATION in groups else []
    for name in dict.fromkeys(shown + tests[:_MOST_DETAILED]):
        omission = omitted_from_calibration(groups[name])
        bins = groups[name]["calibrated"]
        if omission.flatters:
            notes.append(_withheld(f"The calibration of {name}", omission))
        else:
            series[f"{name} ({bins['error']:.1%})"] = bins["confidence"], bins["accuracy"]
            if omission.text:
                how += f" For {name}, it leaves out {omission.text}."
    if series:
        section.charts.append(
            charts.lines("Calibration", how, series, "Confidence", "Accuracy", "xy", True)
        )
    section.note = " ".join(notes)
    return section


def _withheld(figure: str, omission: Omission) -> str:
    return f"{figure}: withheld, since hiding small counts would leave out {omission.text}."


def _charts_by_class(
    name: str, group: Mapping[str, Any], classes: Sequence[str], omission: Omission
) -> Iterator[charts.Chart]:
    left_out = f" Hiding small counts leaves out {omission.text}." if omission.text else ""
    how = "Rows are the true classes and columns the predicted. Off the diagonal are errors."
    confusion = group["confusion"]
    yield charts.heatmap(f"Confusion, {name}", how + left_out, classes, classes, confusion, True)
    if curves := roc_curves_by_area(group, classes):
        how = "Each class against the rest. A curve nearer the top left corner is better."
        how += charts.cut_note(_MOST_CURVES, len(curves), "classes, the weakest,") + left_out
        axes = "False positives", "True positives"
        shown = dict(curves[:_MOST_CURVES])
        yield charts.lines(f"ROC curves, {name}", how, shown, *axes, "xy", True)


def causes_section(groups: Analyses, analysis: Mapping[str, Any]) -> Section:
    """The shortcut score, unfamiliar images, and the analyses of features, masks and probes."""
    note = charts.cut_note(_MOST_BARS, len(groups), "groups of images")
    groups = dict(list(groups.items())[:_MOST_BARS])
    for name, group in groups.items():
        if left_out := "counts" in group and omitted_by_class(group).text:
            note += f" For {name}, the figures about features leave out {left_out}."
    section = Section("What the model relies on", note=note.strip())

    def add(title: str, how: str, rows: Any, unit: str, percent: bool = True) -> None:
        """Add a bar chart of those (name, {bar: value}) pairs whose values are known."""
        known = {name: {k: v for k, v in row.items() if v is not None} for name, row in rows}
        if known := {name: row for name, row in known.items() if row}:
            section.charts.append(charts.bars(title, how, known, unit, percent))

    def single(key: str) -> Any:
        return ((name, {key: group.get(key)}) for name, group in groups.items())

    add("Shortcut score", SHORTCUT_HOW, single("shortcut"), "Predictions changed")
    how = "The share of images that the model flags as unlike any source's. At a source it is 1%."
    add("Unfamiliar images", how, single("unfamiliar"), "Images flagged")
    how = "How well one feature separates the classes, on average. Higher is better."
    if any("kept" in group["fisher"] for group in groups.values()):
        how += " If the mask finds what matters, kept features score above inactive ones."
    fisher = ((name, group["fisher"]) for name, group in groups.items())
    add("Fisher score", how, fisher, "Variance between classes / within", False)
    how = "The mean absolute correlation between features. At 1, they all carry the same signal."
    add("Feature redundancy", how, single("redundancy"), "Redundancy", False)
    if overlap := analysis.get("overlap"):
        how = "The cosine between sites' mean masks. Near 1, they keep the same features."
        names = overlap["names"]
        section.charts.append(charts.heatmap("Mask overlap", how, names, names, overlap["cosines"]))
    probes = analysis.get("probes", {})
    how = (
        "A linear probe's accuracy on held-out source images. If the model separates style from "
        "content, only z predicts the site, and only s and c predict the class."
    )
    rows = LATENTS | {"guessing": "guessing"}
    scores = (
        (text, {kind: probes[kind].get(key) for kind in probes}) for key, text in rows.items()
    )
    add("What s, z and c reveal", how, scores, "Accuracy")
    return section


def images_section(pictures: Pictures, name: str, classes: Sequence[str]) -> Section:
    """Counterfactuals, Grad-CAM and t-SNE of the images that the page calls `name`."""
    captions = [classes[label] for label in pictures.labels]
    how = "Below each image is a counterfactual: the same shapes in other colours and textures."
    rows = [pictures.originals, pictures.counterfactuals]
    figures = [charts.pictures(f"Counterfactuals, {name}", how, rows, captions)]
    if pictures.grad_cam is not None:
        how = "Bright regions drove the prediction. They should lie on the object."
        rows = [pictures.originals, pictures.grad_cam]
        figures.append(charts.pictures(f"Grad-CAM, {name}", how, rows, captions))
    for part, points in pictures.maps.items():
        how = "Each point is an image, and images with similar features lie close together. "
        if part == "inactive":
            how += "If the mask is right, the classes mix here."
        else:
            how += "Each class should form a cluster."
        how += charts.cut_note(MOST_MAPPED, pictures.class_count, "classes")
        what = part if part == "features" else f"{part} features"
        if series := {classes[label]: curve for label, curve in points.items()}:
            figures.append(charts.scatter(f"t-SNE of {what}, {name}", how, series))
    return Section("Images", figures, note=_NOTE)
