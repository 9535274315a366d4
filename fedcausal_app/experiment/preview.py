"""Write the page that shows a dataset as a run's model would see it."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets.inspection import Inspection
from fedcausal_app.models import DINOV2_SMALL, SMALL_SIZE
from fedcausal_app.planning.resolve import given_settings, resolve
from fedcausal_app.report.data import data_page
from fedcausal_app.report.page import render_page
from fedcausal_app.settings.files import shipped
from fedcausal_app.stored.files import writing

_MOST_PICTURES, _MOST_IN_A_CLASS = 2000, 8
# Stated here, so that a look at the data needs no download.
DEFAULT_VIEW = Preprocessing(SMALL_SIZE, 0.875, "bicubic")


def write_preview(
    inspection: Inspection, summary: dict[str, Any], flags: Mapping[str, Any], out: Path
) -> None:
    """Write the page for the run that `flags` describe. `summary` is the inspection's."""
    backbone, preprocessing = _view_of(flags)
    cells = sum(map(len, summary["domains"].values()))
    count = min(max(_MOST_PICTURES // max(cells, 1), 1), _MOST_IN_A_CLASS)
    samples = islice(inspection.samples(count, preprocessing), _MOST_PICTURES)
    view = f"As {backbone} sees them, at {preprocessing.size} px."
    if cells > _MOST_PICTURES:
        view += f" Only the first {_MOST_PICTURES:,} pairs of a site and a class are shown."
    cases = (case for finding in summary["findings"] for case in finding["cases"])
    names = islice(
        (name for case in cases for name in case["files"][:_MOST_IN_A_CLASS]), _MOST_PICTURES
    )
    concerned = inspection.pixels_of(names, preprocessing)
    page = data_page(f"Images of {Path(flags['data']).name}", summary, samples, view, concerned)
    with writing(out, "--html") as scratch:
        scratch.write_text(render_page(page), encoding="utf-8")


def _view_of(flags: Mapping[str, Any]) -> tuple[str, Preprocessing]:
    settings = given_settings(flags)
    is_default = settings.backbone == settings.method == "auto" and settings.frozen is None
    if not is_default or settings.has_words or settings.preset or settings.data in shipped("card"):
        settings = resolve(flags)
    if settings.backbone == "auto" or (settings.backbone == DINOV2_SMALL and settings.image_size):
        name, view = DINOV2_SMALL, replace(DEFAULT_VIEW, size=settings.image_size or SMALL_SIZE)
    else:
        from fedcausal_app.models.backbones import build_backbone

        name = settings.backbone
        view = build_backbone(name, settings.image_size).preprocessing
    return name, replace(view, fit=settings.fit)
