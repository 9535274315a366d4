"""`fedcausal predict` and `fedcausal export`."""

from __future__ import annotations

import csv
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from fedcausal_app import api
from fedcausal_app.cli import model_flags as flags
from fedcausal_app.cli.flags import TrustCode
from fedcausal_app.cli.model_flags import remark, tell_event, with_progress
from fedcausal_app.common.events import Job, listening
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.stored.files import FORMULA_STARTS, as_text, atomic, check_not_input, free_path

if TYPE_CHECKING:
    from fedcausal_app.inference.model import Model, Prediction


def predict(
    model: flags.ModelPath,
    images: flags.Images,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write here instead of printing.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    top_k: Annotated[int, typer.Option(min=1, metavar="K", help="Labels for each image.")] = 1,
    device: flags.Device = "auto",
    adapt: flags.Adapt = None,
    backbone: flags.Backbone = None,
    trust_code: TrustCode = False,
    pairs: flags.Reading = None,
) -> None:
    """Label images, as CSV with the columns path, label, confidence, error and unfamiliar."""
    out = free_path(out, overwrite) if out else None
    flags.check_exist(images)
    with listening(tell_event):
        loaded = api.load(model, device, adapt, backbone, trust_code, set=pairs)
        paths = loaded.files_in(images)
    if out:
        check_not_input(out, [*images, *paths, *loaded.own_files()])
    for text in loaded.skipped:
        remark(f"Warning: {text}")
    predictions = _counted(loaded.stream_sources(paths), len(paths))
    if out is None:
        file = sys.stdout  # before a progress bar takes it over
        with listening(tell_event) if file.isatty() else with_progress():
            _write_csv(predictions, file, loaded, top_k)
        return

    try:
        with (
            with_progress(),
            atomic(out) as scratch,
            scratch.open("w", encoding="utf-8", newline="") as file,
        ):
            _write_csv(predictions, file, loaded, top_k)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give another --out.") from error
    remark(f"Wrote {len(paths):,} rows to {out}")


def _counted(predictions: Iterable[Prediction], total: int) -> Iterator[Prediction]:
    job = Job("Predicting", total)
    for prediction in predictions:
        yield prediction
        job.advance(1)


def _write_csv(predictions: Iterable[Prediction], file: TextIO, model: Model, top_k: int) -> None:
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
    unreadable = []
    for prediction in predictions:
        path = os.fsencode(str(prediction.path)).decode(errors="backslashreplace")
        if prediction.error:
            unreadable.append(f"{path} ({prediction.error})")
        else:
            labelled += 1
            unfamiliar += bool(prediction.unfamiliar)
        row = {
            # A spreadsheet must not take a name for a formula. `./` keeps a path usable.
            "path": f"./{path}" if path.startswith(FORMULA_STARTS) else path,
            "label": as_text(prediction.label or ""),
            "confidence": _number(prediction.confidence),
            "error": prediction.error,
            "adapted": "true" if prediction.adapted else "false",
            "outlier_score": _number(prediction.outlier_score),
            "unfamiliar": {None: "", True: "true", False: "false"}[prediction.unfamiliar],
            "set": as_text("|".join(one.replace("|", r"\|") for one in prediction.set or ())),
        }
        if top_k > 1:
            for rank, (label, p) in enumerate(model.top(prediction, top_k)[1:], 2):
                row |= {f"label_{rank}": as_text(label), f"confidence_{rank}": _number(p)}
        writer.writerow(row)
    if not labelled:
        raise InputError(f"No file could be read as an image: {unreadable[0]}. Check the files.")
    if unfamiliar > labelled / 4:
        known = "those of its calibration" if model.site else "any source's"
        remark(f"Note: {unfamiliar:,} of {labelled:,} image(s) are unlike {known}.")
    if unreadable:
        remark(f"Warning: {len(unreadable)} unreadable file(s) got no label: see the error column.")


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.6f}"


def export(
    model: flags.ModelPath,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    format_: Annotated[str, typer.Option("--format", metavar="NAME", help="onnx.")] = "onnx",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    backbone: flags.Backbone = None,
    trust_code: TrustCode = False,
) -> None:
    """Write the whole path from pixels to probabilities as one ONNX file."""
    if format_.lower() != "onnx":
        raise unknown("format", format_, ["onnx"])
    with listening(tell_event):
        api.export(model, out, overwrite, backbone, trust_code)
    remark(f"Wrote {out}")
