"""The commands on a saved model, such as predict, evaluate, calibrate and serve."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from fedcausal_app import api
from fedcausal_app.cli.flags import TrustCode, flag, keywords
from fedcausal_app.common.events import Event, listening
from fedcausal_app.common.names import counted, printable
from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import (
    check_not_input,
    decode_text,
    free_path,
    user_path,
    writing,
)

ModelPath = Annotated[Path, typer.Argument(help="A run's folder, a model's, or hf:ORG/NAME.")]
Images = Annotated[list[Path], typer.Argument(help="Images, folders of them, or tables of paths.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
DeviceName = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, mps, cuda or cuda:N.")]
Adapt = Annotated[
    bool | None,
    typer.Option(help="Adapt to these images, all from one site. Default: as in the run."),
]
MovedEncoder = Annotated[
    str | None, typer.Option(metavar="NAME", help="The frozen encoder, if its folder has moved.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace --out.")]
Host = Annotated[str, typer.Option(metavar="ADDRESS", help="Any other needs a token.")]
Port = Annotated[int, typer.Option(metavar="N", help="0 takes a free one.")]
TokenFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Holds the token. Or set FEDCAUSAL_TOKEN.")
]
Reading = Annotated[
    list[str] | None,
    flag(
        "KEY=VALUE",
        "How the images are read, such as labels.*, columns.*, layout, finding or window.",
        "--set",
    ),
]


def predict(
    model: ModelPath,
    images: Images,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write here instead of printing.")
    ] = None,
    overwrite: Overwrite = False,
    top_k: Annotated[int, typer.Option(min=1, metavar="K", help="Labels for each image.")] = 1,
    heat_maps: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Gets a picture of each case's attention.")
    ] = None,
    device: DeviceName = "auto",
    adapt: Adapt = None,
    backbone: MovedEncoder = None,
    trust_code: TrustCode = False,
    pairs: Reading = None,
) -> None:
    """Label images or cases, as CSV with the columns path, label, confidence and more."""
    out = free_path(out, overwrite) if out else None
    _check_exist(images)
    maps = user_path(heat_maps) if heat_maps else None
    if maps and maps.exists() and not (maps.is_dir() and (overwrite or not any(maps.iterdir()))):
        raise InputError(f"{maps} exists. Give a new folder for --heat-maps, or add --overwrite.")
    with listening(_tell_event):
        loaded = api.load(model, device, adapt, backbone, trust_code, set=pairs)
        if maps and not loaded.task.has_cases:
            raise InputError("Only a model of cases has heat maps. Leave out --heat-maps.")
        paths = loaded.files_in(images)
    from fedcausal_app.datasets.records import files_of

    if out:
        check_not_input(out, [*images, *chain(*map(files_of, paths)), *loaded.own_files()])
    for text in loaded.skipped:
        _remark(f"Warning: {text}")
    from fedcausal_app.inference.prediction_table import write_predictions

    if out is None:
        file = sys.stdout  # before a progress bar takes it over
        with listening(_tell_event) if file.isatty() else _with_progress():
            remarks = write_predictions(paths, file, loaded, top_k, maps)
    else:
        with (
            _with_progress(),
            writing(out) as scratch,
            scratch.open("w", encoding="utf-8", newline="") as file,
        ):
            remarks = write_predictions(paths, file, loaded, top_k, maps)
        remarks.append(f"Wrote {counted(len(paths), 'row')} to {out}")
    for text in remarks:
        _remark(text)


def export(
    model: ModelPath,
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file or the folder to write.")],
    format_: Annotated[str, typer.Option("--format", metavar="NAME", help="onnx or hub.")] = "onnx",
    overwrite: Overwrite = False,
    backbone: MovedEncoder = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a model as one ONNX file, or as a folder for the Hugging Face hub."""
    with listening(_tell_event):
        api.export(model, out, overwrite, backbone, trust_code, format_)
    _remark(f"Wrote {out}")


def evaluate(
    context: typer.Context,
    model: ModelPath,
    folder: Annotated[
        Path | None, typer.Argument(help="A <class>/<image> folder, or a label file.")
    ] = None,
    engine: Annotated[
        str | None, flag("NAME", "A deployment, whose sites score the model.")
    ] = None,
    by: Annotated[
        list[str] | None, flag("COLUMN", "Score each subgroup of the label file; repeatable.")
    ] = None,
    html: Annotated[str | None, flag("FILE", "Write a page with the errors as pictures.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --html.")] = False,
    as_json: AsJson = False,
    device: DeviceName = "auto",
    adapt: Adapt = None,
    backbone: MovedEncoder = None,
    trust_code: TrustCode = False,
    pairs: Reading = None,
) -> None:
    """Score a model on labelled images, or at a deployment's sites, class by class."""
    if folder and not user_path(folder).exists():
        raise InputError(
            f"There is no folder {folder}. Give a <class>/<image> folder or a label file."
        )
    given = keywords(context)
    del given["as_json"]
    with listening(_tell_event):
        scores = api.evaluate(data=given.pop("folder"), **given)
    if as_json:
        print(json.dumps(scores, indent=2))
    else:
        _show(scores.grids(folder.resolve().name if folder else ""), scores.sentences())
    if html:
        _remark(f"Wrote {html}")


def label(
    context: typer.Context,
    model: ModelPath,
    folder: Annotated[Path, typer.Argument(help="The site's images.")],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="Gets each answer at once.")],
    count: Annotated[int, typer.Option(min=1, metavar="N", help="How many to label.")] = 30,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    token_file: TokenFile = None,
    backbone: MovedEncoder = None,
    trust_code: TrustCode = False,
    pairs: Reading = None,
) -> None:
    """Label some random images on a page, for `calibrate`."""
    given = keywords(context)
    token = _token_in(user_path(file)) if (file := given.pop("token_file")) else None
    with listening(_tell_event):
        api.label(token=token, **given)


def calibrate(
    context: typer.Context,
    model: ModelPath,
    folder: Annotated[
        Path, typer.Argument(help="The site's images, with labels or not, or `label`'s file.")
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The new model's folder.")],
    shares: Annotated[
        str | None, flag("CLASS=SHARE,...", "How common each class is here: a=0.9,b=0.1.")
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The class, or the findings, not to miss.")
    ] = None,
    sensitivity: Annotated[
        float | None, typer.Option(metavar="SHARE", help="How much of it to find, such as 0.95.")
    ] = None,
    confidence: Annotated[
        float, typer.Option(metavar="SHARE", help="How sure that sensitivity is.")
    ] = 0.95,
    coverage: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Give sets that hold the truth so often.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Picks the held-out images.")] = 0,
    device: DeviceName = "auto",
    backbone: MovedEncoder = None,
    trust_code: TrustCode = False,
    pairs: Reading = None,
) -> None:
    """Fit a copy of a model to a new site's images, with its class shares or a few labels."""
    _check_exist([folder])
    given = keywords(context)
    with _with_progress():
        calibrated = api.calibrate(data=given.pop("folder"), **given)
    _show({}, [f"Wrote the model {out}.", *calibrated.sentences()])


def monitor(
    model: ModelPath,
    images: Images,
    as_json: AsJson = False,
    device: DeviceName = "auto",
    backbone: MovedEncoder = None,
    trust_code: TrustCode = False,
    pairs: Reading = None,
) -> None:
    """Say whether unlabelled images have drifted from those that a model knows."""
    _check_exist(images)
    with _with_progress():
        drift = api.monitor(model, images, device, backbone, trust_code, set=pairs)
    if as_json:
        print(json.dumps(drift, indent=2))
    else:
        _show({"": drift.grid()}, drift.sentences())


def serve(
    model: ModelPath,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    token_file: TokenFile = None,
    device: DeviceName = "auto",
    backbone: MovedEncoder = None,
    trust_code: TrustCode = False,
    pairs: Reading = None,
) -> None:
    """Answer with a model over HTTP, and on a page."""
    token = _token_in(user_path(token_file)) if token_file else None
    with listening(_tell_event):
        api.serve(model, host, port, token, device, backbone, trust_code, set=pairs)


def report(
    folder: Annotated[Path, typer.Argument(help="A run's, a comparison's or a model's folder.")],
    out: Annotated[str | None, flag("FILE.html", "Write here, not to its report.html.")] = None,
    images: Annotated[
        str | None, flag("FOLDER", "Examine the model on this <class>/<image> folder.")
    ] = None,
    baseline: Annotated[str | None, flag("RUN", "Another run, to set beside this one.")] = None,
    pictures: Annotated[
        bool, typer.Option("--pictures", help="Show some of a simulation's images.")
    ] = False,
    backbone: MovedEncoder = None,
    trust_code: TrustCode = False,
    pairs: Reading = None,
) -> None:
    """Write report.html again, with the figures that need a frozen encoder."""
    with _with_progress():
        path = api.write_report(
            folder, out, images, baseline, backbone, trust_code, pictures, set=pairs
        )
    print(f"Wrote {printable(str(path))}")


def _token_in(file: Path) -> str:
    with suppress(UnicodeError):
        if token := decode_text(file.read_bytes()).strip():
            return token
    raise InputError(f"{file} holds no token. Write one: openssl rand -hex 16 > FILE")


def _show(grids: Mapping[str, list[list[str]]], sentences: Iterable[str]) -> None:
    from fedcausal_app.evaluation.tables import table
    from fedcausal_app.experiment.progress import plain_console

    for title, (header, *rows) in grids.items():
        if title:
            print(title)
        plain_console().print(table(header, rows))
    for text in sentences:
        print(printable(text))


def _check_exist(paths: list[Path]) -> None:
    """Refuse a mistyped path before the model is loaded, which is slow."""
    if missing := [path for path in paths if not user_path(path).exists()]:
        raise InputError(f"There is no file or folder {missing[0]}. Check the path.")


@contextmanager
def _with_progress() -> Iterator[None]:
    """Show remarks and a progress bar on standard error."""
    from fedcausal_app.experiment.progress import showing

    with showing(stderr=True) as sink, listening(sink):
        yield


def _tell_event(event: Event) -> None:
    """Show a warning or a note."""
    if event["event"] == "warning":
        _remark(f"Warning: {event['text']}")
    elif event["event"] == "note":
        _remark(event["text"])


def _remark(text: str) -> None:
    """Print beside the output, which may be CSV or JSON."""
    print(printable(text), file=sys.stderr)
