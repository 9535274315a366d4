"""`fedcausal predict`, `fedcausal evaluate` and `fedcausal export`."""

from __future__ import annotations

import csv
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from fedcausal_app import api
from fedcausal_app.cli.flags import TrustCode, flag
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.events import Event, Job, listening
from fedcausal_app.names import printable
from fedcausal_app.storage import FORMULA_STARTS, as_text, atomic, free_path, user_path

if TYPE_CHECKING:
    from fedcausal_app.inference.model import Model, Prediction

ModelPath = Annotated[Path, typer.Argument(help="A run's folder, or its model/.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, mps, cuda or cuda:N.")]
Adapt = Annotated[
    bool | None,
    typer.Option(help="Adapt to these images, all from one site. Default: as in the run."),
]
Backbone = Annotated[
    str | None, typer.Option(metavar="NAME", help="The frozen encoder, if its folder has moved.")
]
Reading = Annotated[
    list[str] | None,
    flag("KEY=VALUE", "columns.*, images, layout, finding, uncertain, fit or window.", "--set"),
]


def predict(
    model: ModelPath,
    images: Annotated[
        list[Path], typer.Argument(help="Images, folders of them, or tables of paths.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write here instead of printing.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    top_k: Annotated[int, typer.Option(min=1, metavar="K", help="Labels for each image.")] = 1,
    device: Device = "auto",
    adapt: Adapt = None,
    backbone: Backbone = None,
    trust_code: TrustCode = False,
    pairs: Reading = None,
) -> None:
    """Label images, as CSV with the columns path, label, confidence, error and unfamiliar."""
    from fedcausal_app.experiment.progress import showing

    out = free_path(out, overwrite) if out else None
    if missing := [path for path in images if not user_path(path).exists()]:
        raise InputError(f"There is no file or folder {missing[0]}. Check the path.")
    with listening(_tell_event):
        loaded = api.load(model, device, adapt, backbone, trust_code, set=pairs)
        paths = loaded.files_in(images)
    for text in loaded.skipped:
        _tell(f"Warning: {text}")
    if loaded.adapt:
        few = len(paths) < len(loaded.classes)
        effect = "too few to change any label" if few else "each label depends on the others"
        _tell(f"Adapting to these {len(paths):,} images: {effect}.")
    predictions = _counted(loaded.stream_sources(paths), len(paths))
    if out is None:
        file = sys.stdout  # before a progress bar takes it over
        bar = nullcontext(_tell_event) if file.isatty() else showing(stderr=True)
        with bar as report, listening(report):
            _write_csv(predictions, file, loaded, top_k)
        return

    try:
        with (
            showing(stderr=True) as report,
            listening(report),
            atomic(out) as scratch,
            scratch.open("w", encoding="utf-8", newline="") as file,
        ):
            _write_csv(predictions, file, loaded, top_k)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give another --out.") from error
    _tell(f"Wrote {len(paths):,} rows to {out}")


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
            "adapted": "true",
            "outlier_score": _number(prediction.outlier_score),
            "unfamiliar": {None: "", True: "true", False: "false"}[prediction.unfamiliar],
        }
        if top_k > 1:
            for rank, (label, p) in enumerate(model.top(prediction, top_k)[1:], 2):
                row |= {f"label_{rank}": as_text(label), f"confidence_{rank}": _number(p)}
        writer.writerow(row)
    if not labelled:
        raise InputError(f"No file could be read as an image: {unreadable[0]}. Check the files.")
    if unfamiliar > labelled / 4:
        _tell(f"Note: {unfamiliar:,} of {labelled:,} image(s) are unlike any source's.")
    if unreadable:
        _tell(f"Warning: {len(unreadable)} unreadable file(s) got no label: see the error column.")


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.6f}"


def evaluate(
    model: ModelPath,
    folder: Annotated[Path, typer.Argument(help="A <class>/<image> folder, or a label file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    device: Device = "auto",
    adapt: Adapt = None,
    backbone: Backbone = None,
    trust_code: TrustCode = False,
    pairs: Reading = None,
) -> None:
    """Score a model on labelled images."""
    from fedcausal_app.evaluation.headline import leading_metric
    from fedcausal_app.evaluation.tables import metrics_table
    from fedcausal_app.experiment.progress import plain_console

    if not user_path(folder).exists():
        raise InputError(
            f"There is no folder {folder}. Give a <class>/<image> folder or a label file."
        )
    with listening(_tell_event):
        metrics = api.load(model, device, adapt, backbone, trust_code, set=pairs).evaluate(folder)
    if others := metrics["unknown_classes"]:
        _tell(f"Warning: left out classes that the model does not know: {', '.join(others)}.")
    if skipped := list(metrics["skipped"]):
        _tell(f"Warning: skipped {len(skipped)} unreadable file(s), such as {skipped[0]}.")
    if as_json:
        print(json.dumps(metrics, indent=2))
    else:
        name = folder.resolve().name + (", adapted" if metrics["adapted"] else "")
        lead = leading_metric([metrics["class_counts"].values()])
        plain_console().print(metrics_table([(name, metrics)], lead))


def export(
    model: ModelPath,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    format_: Annotated[str, typer.Option("--format", metavar="NAME", help="onnx.")] = "onnx",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    backbone: Backbone = None,
    trust_code: TrustCode = False,
) -> None:
    """Write the whole path from pixels to probabilities as one ONNX file."""
    if format_.lower() != "onnx":
        raise unknown("format", format_, ["onnx"])
    with listening(_tell_event):
        api.export(model, out, overwrite, backbone, trust_code)
    _tell(f"Wrote {out}")


def _tell_event(event: Event) -> None:
    if event["event"] == "warning":
        _tell(f"Warning: {event['text']}")
    elif event["event"] == "note":
        _tell(event["text"])


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr)
