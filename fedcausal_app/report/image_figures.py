"""The figures that show single images."""

from collections.abc import Sequence

from fedcausal_app.diagnostics.images import MOST_MAPPED, Pictures
from fedcausal_app.report import charts
from fedcausal_app.report.page import Section

_NOTE = "These figures show real images. Share this page only with those who may see them."


def images_section(found: Pictures, name: str, classes: Sequence[str]) -> Section:
    """Counterfactuals, Grad-CAM and t-SNE of the images that the page calls `name`."""
    captions = [classes[label] for label in found.labels]
    how = "Below each image is a counterfactual: the same shapes in other colours and textures."
    rows = [found.originals, found.counterfactuals]
    figures = [charts.pictures(f"Counterfactuals, {name}", how, rows, captions)]
    if found.grad_cam is not None:
        how = "Bright regions drove the prediction. They should lie on the object."
        rows = [found.originals, found.grad_cam]
        figures.append(charts.pictures(f"Grad-CAM, {name}", how, rows, captions))
    for part, points in found.maps.items():
        how = "Each point is an image, and images with similar features lie close together. "
        if part == "inactive":
            how += "If the mask is right, the classes mix here."
        else:
            how += "Each class should form a cluster."
        how += charts.cut_note(MOST_MAPPED, found.class_count, "classes")
        what = part if part == "features" else f"{part} features"
        if series := {classes[label]: one for label, one in points.items()}:
            figures.append(charts.scatter(f"t-SNE of {what}, {name}", how, series))
    return Section("Images", figures, note=_NOTE)
