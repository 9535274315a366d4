"""The CSV table of `fedcausal predict`."""

import csv
import os
from pathlib import Path
from typing import TextIO

from fedcausal_app.common.events import Job
from fedcausal_app.common.names import counted
from fedcausal_app.errors import InputError
from fedcausal_app.inference.model import Model
from fedcausal_app.stored.files import as_path_text, as_text


def write_predictions(paths: list[Path], file: TextIO, model: Model, top_k: int) -> list[str]:
    """Write a row for each image, with `top_k` labels. Returns what to tell the user of them."""
    columns = ["path", "label", "confidence", "error"]
    if model.adapt:
        columns.append("adapted")
    if model.scores_outliers:
        columns.append("outlier_score")
    columns.append("unfamiliar")
    if model.gives_sets:
        columns.append("set")
    for rank in range(2, min(top_k, len(model.classes)) + 1):
        columns += [f"label_{rank}", f"confidence_{rank}"]
    writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    labelled = unfamiliar = 0
    unreadable, job = [], Job("Predicting", len(paths))
    for prediction in model.stream_sources(paths):
        path = os.fsencode(str(prediction.path)).decode(errors="backslashreplace")
        if prediction.error:
            unreadable.append(f"{path} ({prediction.error})")
        else:
            labelled += 1
            unfamiliar += bool(prediction.unfamiliar)
        row = {
            "path": as_path_text(path),
            "label": as_text(prediction.label or ""),
            "confidence": _number(prediction.confidence),
            "error": prediction.error,
            "adapted": "true" if prediction.adapted else "false",
            "outlier_score": _number(prediction.outlier_score),
            "unfamiliar": {None: "", True: "true", False: "false"}[prediction.unfamiliar],
            "set": as_text("|".join(name.replace("|", r"\|") for name in prediction.set or ())),
        }
        if top_k > 1:
            for rank, (label, p) in enumerate(model.top(prediction, top_k)[1:], 2):
                row |= {f"label_{rank}": as_text(label), f"confidence_{rank}": _number(p)}
        writer.writerow(row)
        job.advance(1)
    if not labelled:
        raise InputError(f"No file could be read as an image: {unreadable[0]}. Check the files.")
    remarks = []
    if unfamiliar > labelled / 4:
        verb = "is" if unfamiliar == 1 else "are"
        known = "those of its calibration" if model.site else "any source's"
        remarks.append(
            f"Note: {unfamiliar:,} of {counted(labelled, 'image')} {verb} unlike {known}."
        )
    if unreadable:
        files = counted(len(unreadable), "unreadable file")
        remarks.append(f"Warning: {files} got no label: see the error column.")
    return remarks


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.6f}"
