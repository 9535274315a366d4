"""What the commands on a saved model share: their flags, and their remarks on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fedcausal_app.cli.flags import flag
from fedcausal_app.common.events import Event, listening
from fedcausal_app.common.names import printable
from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import user_path

ModelPath = Annotated[Path, typer.Argument(help="A run's folder, or a model's.")]
Images = Annotated[list[Path], typer.Argument(help="Images, folders of them, or tables of paths.")]
LabelledImages = Annotated[Path, typer.Argument(help="A <class>/<image> folder, or a label file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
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
    flag(
        "KEY=VALUE",
        "How the images are read, such as labels.*, columns.*, layout, finding or window.",
        "--set",
    ),
]


def check_exist(paths: list[Path]) -> None:
    """Refuse a mistyped path before the model is loaded, which is slow."""
    if missing := [path for path in paths if not user_path(path).exists()]:
        raise InputError(f"There is no file or folder {missing[0]}. Check the path.")


@contextmanager
def with_progress() -> Iterator[None]:
    """Show remarks and a progress bar on standard error."""
    from fedcausal_app.experiment.progress import showing

    with showing(stderr=True) as report, listening(report):
        yield


def tell_event(event: Event) -> None:
    """Show a warning or a note."""
    if event["event"] == "warning":
        remark(f"Warning: {event['text']}")
    elif event["event"] == "note":
        remark(event["text"])


def remark(text: str) -> None:
    """Print beside the output, which may be CSV or JSON."""
    print(printable(text), file=sys.stderr)
