"""`fedcausal predict` and `fedcausal evaluate`."""

from __future__ import annotations

import csv
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from fedcausal_app import api
from fedcausal_app.errors import InputError
from fedcausal_app.storage import FORMULA_STARTS, as_text, atomic, user_path

if TYPE_CHECKING:
    from fedcausal_app.experiment.model import Model, Prediction

ModelPath = Annotated[Path, typer.Argument(help="A run's folder, or its model/.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, mps, cuda or cuda:N.")]
Adapt = Annotated[
    bool | None,
    typer.Option(help="Adapt to these images, all from one site. Default: as in the run."),
]
Backbone = Annotated[
    str | None, typer.Option(metavar="NAME", help="The frozen encoder, if its folder has moved.")
]


def predict(
    model: ModelPath,
    images: Annotated[list[Path], typer.Argument(help="Images, or folders of them at any depth.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write here instead of printing.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    device: Device = "auto",
    adapt: Adapt = None,
    backbone: Backbone = None,
) -> None:
    """Label images, as CSV with the columns path, label, confidence and error."""
    from rich.progress import track

    from fedcausal_app.datasets.walk import expand_folders
    from fedcausal_app.experiment.progress import plain_console

    out = user_path(out) if out else None
    if out and os.path.lexists(out) and not (overwrite and out.is_file()):
        raise InputError(f"{out} exists. Give another --out, or add --overwrite to replace a file.")
    paths = expand_folders(images)
    loaded = api.load(model, device, adapt, backbone)
    console = plain_console(stderr=True)
    shown = out is not None and console.is_terminal
    predictions = loaded.stream(
        track(paths, "Predicting", console=console, transient=True) if shown else paths
    )
    if loaded.adapt:
        few = len(paths) < len(loaded.classes)
        effect = "too few to change any label" if few else "each label depends on the others"
        _tell(f"Adapting to these {len(paths):,} images: {effect}.")
    if out is None:
        _write_csv(predictions, sys.stdout, loaded)
        return

    try:
        with atomic(out) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            _write_csv(predictions, file, loaded)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give another --out.") from error
    _tell(f"Wrote {len(paths):,} rows to {out}")


def _write_csv(predictions: Iterable[Prediction], file: TextIO, model: Model) -> None:
    writer = csv.writer(file, lineterminator="\n")
    further = ["adapted"] * model.adapt + ["outlier_score"] * model.scores_outliers
    writer.writerow(["path", "label", "confidence", "error", *further])
    labelled, unreadable = 0, []
    for prediction in predictions:
        path = os.fsencode(str(prediction.path)).decode(errors="backslashreplace")
        if prediction.error:
            unreadable.append(f"{path} ({prediction.error})")
        else:
            labelled += 1
        writer.writerow(
            [
                # A spreadsheet must not take a name for a formula. `./` keeps a path usable.
                f"./{path}" if path.startswith(FORMULA_STARTS) else path,
                as_text(prediction.label or ""),
                _number(prediction.confidence),
                prediction.error,
                *["true"] * model.adapt,
                *[_number(prediction.outlier_score)] * model.scores_outliers,
            ]
        )
    if not labelled:
        raise InputError(f"No file could be read as an image: {unreadable[0]}. Check the files.")
    if unreadable:
        _tell(f"Warning: {len(unreadable)} unreadable file(s) got no label: see the error column.")


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.6f}"


def evaluate(
    model: ModelPath,
    folder: Annotated[Path, typer.Argument(help="A <class>/<image> folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    device: Device = "auto",
    adapt: Adapt = None,
    backbone: Backbone = None,
) -> None:
    """Score a model on labelled images."""
    from fedcausal_app.experiment.progress import plain_console
    from fedcausal_app.experiment.tables import metrics_table

    if not user_path(folder).is_dir():
        raise InputError(f"There is no folder {folder}. Give a <class>/<image> folder.")
    metrics = api.load(model, device, adapt, backbone).evaluate(folder)
    if unknown := metrics["unknown_classes"]:
        _tell(f"Warning: left out classes that the model does not know: {', '.join(unknown)}.")
    if skipped := list(metrics["skipped"]):
        _tell(f"Warning: skipped {len(skipped)} unreadable file(s), such as {skipped[0]}.")
    if as_json:
        print(json.dumps(metrics, indent=2))
    else:
        name = folder.resolve().name + (", adapted" if metrics["adapted"] else "")
        plain_console().print(metrics_table([(name, metrics)]))


def _tell(text: str) -> None:
    from fedcausal_app.experiment.tables import printable

    print(printable(text), file=sys.stderr)
