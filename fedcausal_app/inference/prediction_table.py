"""The CSV table of `fedcausal predict`."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from fedcausal_app.common.events import Job
from fedcausal_app.common.names import counted, unit_of
from fedcausal_app.datasets.records import Case
from fedcausal_app.errors import InputError
from fedcausal_app.inference.attended import heat_map
from fedcausal_app.inference.model import Model, Prediction
from fedcausal_app.stored.files import as_path_text, as_text, atomic

_DECISIVE = 3  # images of a case
_OURS = ("path", "label", "confidence", "error", "unfamiliar", "images", "decisive", "attention")


def write_predictions(
    sources: Sequence[Path | Case], file: TextIO, model: Model, top_k: int, maps: Path | None = None
) -> list[str]:
    """Write a row for each image or case. Returns what to tell the user of them.

    Args:
        top_k: How many labels a row has.
        maps: A folder, which gets each case's heat map.
    """
    columns, unit = _columns(model, top_k), unit_of(model.task.name)
    header = [*columns, "heat_map"] if maps else columns
    writer = csv.DictWriter(file, header, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    labelled = unfamiliar = 0
    unreadable, job = [], Job("Predicting", len(sources), f"{unit}s")
    for number, (read, prediction) in enumerate(model.examine(model.read(sources)), 1):
        row = _row(prediction, model, top_k)
        if prediction.error:
            unreadable.append(f"{row['path']} ({prediction.error})")
        else:
            labelled += 1
            unfamiliar += bool(prediction.unfamiliar)
        if maps and read.case and prediction.attention:
            stem = re.sub(r"[^\w.-]", "_", Path(read.case.case.name).name)[:60]
            with atomic(path := maps / f"{number}-{stem}.png") as scratch:
                heat_map(read.case, prediction.attention).save(scratch, "PNG")
            row["heat_map"] = as_path_text(str(path))
        writer.writerow(row)
        job.advance(1)
    if not labelled:
        raise InputError(f"No file could be read as an image: {unreadable[0]}. Check the files.")
    remarks = []
    if unfamiliar > labelled / 4:
        verb = "is" if unfamiliar == 1 else "are"
        known = "those of its calibration" if model.site else "any source's"
        remarks.append(f"Note: {unfamiliar:,} of {counted(labelled, unit)} {verb} unlike {known}.")
    if unreadable:
        files = counted(len(unreadable), "unreadable file")
        remarks.append(f"Warning: {files} got no label: see the error column.")
    return remarks


def _columns(model: Model, top_k: int) -> list[str]:
    columns = ["path", "label", "confidence", "error"]
    if model.task.is_multi_label:
        columns.remove("confidence")
    if model.adapt:
        columns.append("adapted")
    if model.scores_outliers:
        columns.append("outlier_score")
    columns.append("unfamiliar")
    if model.gives_sets:
        columns.append("set")
    if model.task.has_cases:
        columns += ["images", "decisive", "attention"]
    if model.task.is_multi_label:
        return columns + list(map(_column_of, model.classes))
    for rank in range(2, min(top_k, len(model.classes)) + 1):
        columns += [f"label_{rank}", f"confidence_{rank}"]
    return columns


def _column_of(finding: str) -> str:
    return f"{finding} (finding)" if finding in _OURS else as_text(finding)


def _row(prediction: Prediction, model: Model, top_k: int) -> dict[str, Any]:
    row: dict[str, Any] = {
        "path": as_path_text(_readable(str(prediction.path))),
        "label": as_text(prediction.label or ""),
        "confidence": _number(prediction.confidence),
        "error": prediction.error,
        "adapted": "true" if prediction.adapted else "false",
        "outlier_score": _number(prediction.outlier_score),
        "unfamiliar": {None: "", True: "true", False: "false"}[prediction.unfamiliar],
        "set": _joined(prediction.set or ()),
    }
    if attention := prediction.attention:
        names, weights = zip(*attention.top(_DECISIVE), strict=True)
        row["images"], row["decisive"] = len(attention.names), _joined(map(_readable, names))
        row["attention"] = "|".join(f"{weight:.3f}" for weight in weights)
    if model.task.is_multi_label:
        row |= {
            _column_of(name): _number(p) for name, p in model.top(prediction, len(model.classes))
        }
    elif top_k > 1:
        for rank, (label, p) in enumerate(model.top(prediction, top_k)[1:], 2):
            row |= {f"label_{rank}": as_text(label), f"confidence_{rank}": _number(p)}
    return row


def _readable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _joined(names: Iterable[str]) -> str:
    return as_text("|".join(name.replace("|", r"\|") for name in names))


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.6f}"
