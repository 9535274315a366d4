"""The Python interface. Imports wait until a call, so that importing the package is quick."""

from __future__ import annotations

import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedcausal_app.experiment.folder import Run
    from fedcausal_app.experiment.model import Model
    from fedcausal_app.settings import Settings


def run(*, progress: bool = True, **settings: Any) -> Run:
    """Train, select and test, as `fedcausal run` does.

    Each keyword is a setting, with `_` for `-`. A method's own go in a dict:
    `run(method="feduni", data="images", target="sketch", batch_size=16, feduni={"beta": 0.5})`.
    `data` may also be a dataset of (image, label), or a dict of one for each site.
    Raises `InputError` for bad input, before any training, and `RunError` if the run fails.
    """
    from fedcausal_app.engines import launch
    from fedcausal_app.experiment.folder import Run
    from fedcausal_app.experiment.progress import showing

    resolved = _resolve(settings)
    with showing() if progress else nullcontext(lambda event: None) as report:
        launch(resolved, report)
    return Run(Path(resolved.out))


def inspect(data: Any, **settings: Any) -> dict[str, Any]:
    """What `fedcausal inspect --json` prints."""
    from fedcausal_app.datasets import read_collection
    from fedcausal_app.datasets.inspection import inspect_collection

    return inspect_collection(read_collection(_resolve(settings | {"data": data})))


def _resolve(settings: dict[str, Any]) -> Settings:
    from fedcausal_app.settings import resolve

    if not isinstance(data := settings.get("data"), str | os.PathLike | None):
        from fedcausal_app.datasets.python import export_dataset

        settings = settings | {"data": export_dataset(data)}
    return resolve(settings)


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    adapt: bool | None = None,
    backbone: str | None = None,
) -> Model:
    """The model of a finished run, from the run's folder or from its `model/`.

    With `adapt`, each call of `predict` adapts to the images that it is given; unset, the run's
    setting holds. `backbone` names the same encoder in another place.
    """
    from fedcausal_app.experiment.model import Model

    return Model(path, device, adapt, backbone)
