"""`fedcausal report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedcausal_app import api
from fedcausal_app.cli.flags import TrustCode, flag
from fedcausal_app.cli.model_flags import Backbone, Reading
from fedcausal_app.common.events import listening
from fedcausal_app.common.names import printable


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
    backbone: Backbone = None,
    trust_code: TrustCode = False,
    pairs: Reading = None,
) -> None:
    """Write report.html again, with the figures that need a frozen encoder."""
    from fedcausal_app.experiment.progress import showing

    with showing(stderr=True) as show, listening(show):
        path = api.write_report(
            folder, out, images, baseline, backbone, trust_code, pictures, set=pairs
        )
    print(f"Wrote {printable(str(path))}")
