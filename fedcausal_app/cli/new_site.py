"""`fedcausal evaluate`, `calibrate`, `monitor` and `serve`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import typer

from fedcausal_app import api
from fedcausal_app.cli import model_flags as flags
from fedcausal_app.cli.flags import TrustCode
from fedcausal_app.common.events import listening
from fedcausal_app.common.names import printable
from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import decode_text, user_path


def evaluate(
    model: flags.ModelPath,
    folder: flags.LabelledImages,
    as_json: flags.AsJson = False,
    device: flags.Device = "auto",
    adapt: flags.Adapt = None,
    backbone: flags.Backbone = None,
    trust_code: TrustCode = False,
    pairs: flags.Reading = None,
) -> None:
    """Score a model on labelled images, class by class."""
    if not user_path(folder).exists():
        raise InputError(
            f"There is no folder {folder}. Give a <class>/<image> folder or a label file."
        )
    with listening(flags.tell_event):
        found = api.evaluate(model, folder, device, adapt, backbone, trust_code, set=pairs)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        _show(found.grids(folder.resolve().name), found.sentences())


def calibrate(
    model: flags.ModelPath,
    folder: flags.LabelledImages,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The new model's folder.")],
    positive: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The class that must not be missed.")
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
    device: flags.Device = "auto",
    backbone: flags.Backbone = None,
    trust_code: TrustCode = False,
    pairs: flags.Reading = None,
) -> None:
    """Fit a copy of a model to about 100 labelled images of a new site."""
    flags.check_exist([folder])
    with flags.with_progress():
        calibrated = api.calibrate(
            model,
            folder,
            out=out,
            positive=positive,
            sensitivity=sensitivity,
            confidence=confidence,
            coverage=coverage,
            seed=seed,
            device=device,
            backbone=backbone,
            trust_code=trust_code,
            set=pairs,
        )
    _show({}, [f"Wrote the model {out}.", *calibrated.sentences()])


def monitor(
    model: flags.ModelPath,
    images: flags.Images,
    as_json: flags.AsJson = False,
    device: flags.Device = "auto",
    backbone: flags.Backbone = None,
    trust_code: TrustCode = False,
    pairs: flags.Reading = None,
) -> None:
    """Say whether unlabelled images have drifted from those that a model knows."""
    flags.check_exist(images)
    with flags.with_progress():
        found = api.monitor(model, images, device, backbone, trust_code, set=pairs)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        _show({"": found.grid()}, found.sentences())


def serve(
    model: flags.ModelPath,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any other needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes a free one.")] = 8000,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds the token. Or set FEDCAUSAL_TOKEN.")
    ] = None,
    device: flags.Device = "auto",
    backbone: flags.Backbone = None,
    trust_code: TrustCode = False,
    pairs: flags.Reading = None,
) -> None:
    """Answer with a model over HTTP, and on a page."""
    token = _token_in(user_path(token_file)) if token_file else None
    with listening(flags.tell_event):
        api.serve(model, host, port, token, device, backbone, trust_code, set=pairs)


def _token_in(file: Path) -> str:
    try:
        if token := decode_text(file.read_bytes()).strip():
            return token
    except UnicodeError:
        pass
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
