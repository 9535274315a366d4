"""The page of `evaluate --html`: a model's scores, and its errors as pictures."""

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from fedcausal_app.common.data_urls import picture_url
from fedcausal_app.common.names import counted, unit_of
from fedcausal_app.datasets.records import files_of
from fedcausal_app.diagnostics.predictions import error_sums
from fedcausal_app.errors import InputError
from fedcausal_app.inference.model import Model
from fedcausal_app.inference.scores import Evaluation
from fedcausal_app.inference.suspects import find_suspects
from fedcausal_app.report.page import (
    CaptionedPicture,
    Page,
    PageTable,
    Section,
    Verdict,
    render_page,
)
from fedcausal_app.report.verdict import describe_errors
from fedcausal_app.stored.files import check_not_input, writing

_MOST_SHOWN, _LARGEST = 300, 320  # pictures, and their pixels
_PRIVATE = "This page shows real images and their files' names. Keep it at the site."
_ORDER = (
    "Those whose label is likeliest to be wrong come first. The percentage is the label's "
    "probability under the model, once that is fitted to the other patients' labels."
)


def evaluate_with_page(model: Model, data: Any, by: str | Iterable[str], out: Path) -> Evaluation:
    """Score the model, and write the page to `out`."""
    if model.task.is_multi_label:
        raise InputError(
            "--html shows errors of one class for another, which findings do not have. For a page "
            "of each finding's scores, use: fedcausal report MODEL --images LABELS"
        )
    evaluation, files, images = model.score_labelled(data, by, with_features=True)
    named = [data] if isinstance(data, str | os.PathLike) else []
    check_not_input(
        out, [*named, *chain(*map(files_of, files.paths)), *model.own_files()], "--html"
    )
    suspects, classes = find_suspects(model, images), model.classes
    errors = Section("Errors", note=_ORDER if suspects else "There are none.")
    if len(suspects) > _MOST_SHOWN:
        errors.note += f" These are the first {_MOST_SHOWN} of {counted(len(suspects), 'error')}."
    root = os.path.commonpath([os.path.dirname(os.path.abspath(str(p))) for p in files.paths])
    shown = suspects[:_MOST_SHOWN]
    for suspect, image in zip(shown, model.read(files.paths[s.row] for s in shown), strict=True):
        label, said = classes[images.labels[suspect.row]], classes[suspect.predicted]
        caption = f"Labelled {label} ({suspect.plausibility:.0%}). The model says {said}."
        link = "" if image.pixels is None else picture_url(image.pixels, _LARGEST)
        errors.cases.append(CaptionedPicture(os.path.relpath(str(image.path), root), caption, link))

    predicted = images.labels.copy()
    predicted[[s.row for s in suspects]] = [s.predicted for s in suspects]
    sums = error_sums(images.log_probabilities, images.labels, 1, predicted)
    counts = {name: sums[name].tolist() for name in sums}
    verdict = describe_errors("Here", counts, classes, unit_of(model.task.name))
    tables = [PageTable(title or "All images", grid) for title, grid in evaluation.grids().items()]
    scores = Section("Scores", tables=tables, note=" ".join(evaluation.sentences()))
    page = Page(
        "The model's errors", _PRIVATE, [], model.skipped, [scores, errors], Verdict([*verdict])
    )
    with writing(out, "--html") as scratch:
        scratch.write_text(render_page(page), encoding="utf-8")
    return evaluation
