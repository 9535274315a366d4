"""Where a run executes: in this process, in Flower's simulation, or in a deployment."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcausal_app.errors import InputError, RunError, as_run_error

if TYPE_CHECKING:
    from fedcausal_app.events import Report
    from fedcausal_app.settings import Settings


def launch(settings: Settings, report: Report, resume: bool = False) -> None:
    """Check the input, cheapest check first, and then run to the end."""
    from fedcausal_app.deployment.connection import find_connection
    from fedcausal_app.experiment.folder import RunFolder
    from fedcausal_app.settings.schema import LOCAL_ENGINES

    if settings.engine in LOCAL_ENGINES:
        with nullcontext() if resume else RunFolder(settings).requested(settings), _as_run_error():
            _run_here(settings, report, resume)
        return
    connection = find_connection(settings.engine)
    from fedcausal_app.engines.remote import run_remotely

    with _as_run_error():
        run_remotely(connection, settings, report, resume)


def go_on(folder: Path, changes: dict[str, Any], report: Report) -> None:
    """Resume the run in `folder`, which may lie on a deployment's server."""
    from fedcausal_app.deployment.connection import find_connection
    from fedcausal_app.experiment.resuming import finished_result, stored_settings
    from fedcausal_app.settings.schema import LOCAL_ENGINES

    if changes.get("engine", "ray") not in LOCAL_ENGINES and not folder.exists():
        connection = find_connection(changes["engine"])
        from fedcausal_app.engines.remote import resume_remotely

        with _as_run_error():
            resume_remotely(connection, folder, changes, report)
        return
    settings = stored_settings(folder, changes)
    if result := finished_result(settings):
        report({"event": "note", "text": "The run has finished. --rounds extends it."})
        report({"event": "finished", "folder": str(folder), "result": result})
    else:
        launch(settings, report, resume=True)


def _run_here(settings: Settings, report: Report, resume: bool) -> None:
    from fedcausal_app.datasets import open_data
    from fedcausal_app.events import listening

    with listening(report):  # a card may download
        sources = len(open_data(settings).sources)
        from fedcausal_app.clients.encoding_time import announce_encoding  # imports torch
        from fedcausal_app.methods import registry

        registry.create(settings).check_backbone()
        announce_encoding([settings])
    if settings.engine == "inline":
        from fedcausal_app.engines.inline import run_inline

        run_inline(settings, report, resume)
    else:
        from fedcausal_app.engines.simulation import run_simulation

        run_simulation(settings, sources, report, resume)


@contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise as_run_error(error) from error
