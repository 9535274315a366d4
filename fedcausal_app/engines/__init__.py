"""Where a run executes: in this process, in Flower's simulation, or in a deployment."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from platform import python_version
from tempfile import TemporaryDirectory
from typing import Any

from fedcausal_app.common.events import EventSink, listening
from fedcausal_app.deployment.connection import find_connection
from fedcausal_app.errors import InputError, RunError, as_run_error
from fedcausal_app.experiment.orders import UpdateOrder
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import LOCAL_ENGINES
from fedcausal_app.stored.run_folder import RunFolder


def launch(settings: Settings, sink: EventSink, resume: bool = False) -> None:
    """Run on the engine that `settings` names, and send the progress to `sink`.

    The cheapest checks come first, so that bad input fails before torch is imported.
    """
    if settings.engine == "ray":
        check_ray()
    if settings.engine in LOCAL_ENGINES:
        folder = RunFolder(settings.out, settings.tensorboard)
        request = nullcontext() if resume else folder.requested(settings.given())
        with request, _as_run_error():
            _run_here(settings, sink, resume)
        return
    connection = find_connection(settings.engine)
    from fedcausal_app.engines.remote import run_remotely

    with _as_run_error():
        run_remotely(connection, settings, sink, resume)


def show_plan(settings: Settings, sink: EventSink) -> None:
    """Survey the sites and report the plan. Nothing is trained, and no folder is written."""
    if settings.engine not in LOCAL_ENGINES:
        connection = find_connection(settings.engine)
        from fedcausal_app.engines.remote import run_remotely

        with _as_run_error():
            return run_remotely(connection, settings, sink, is_dry=True)
    from fedcausal_app.engines.inline import plan_inline

    with _as_run_error(), TemporaryDirectory() as scratch:  # for the simulated sites' state
        return plan_inline(settings.model_copy(update={"out": scratch}), sink)


def check_ray() -> None:
    """Raise `InputError` if Ray is not installed."""
    if not find_spec("ray"):
        raise InputError(
            f"The engine 'ray' needs Ray, which is not installed for Python {python_version()}: "
            "Flower brings it for Python 3.11 to 3.14. Use one of those, or --engine inline."
        )


def resume_run(
    folder: Path, changes: dict[str, Any], sink: EventSink, trust_code: bool = False
) -> None:
    """Resume the run in `folder`, which may lie on a deployment's server."""
    from fedcausal_app.experiment.resume import check_resumable, finished_result, stored_settings

    if changes.get("engine", "ray") not in LOCAL_ENGINES and not folder.exists():
        connection = find_connection(changes["engine"])
        from fedcausal_app.engines.remote import resume_remotely

        with _as_run_error():
            resume_remotely(connection, folder, changes, sink, trust_code)
        return
    with listening(sink):
        settings = stored_settings(folder, changes, trust_code)
        if result := finished_result(settings):
            _write_missing_report(settings)
            sink({"event": "note", "text": "The run has finished. --rounds extends it."})
            sink({"event": "finished", "folder": str(folder), "result": result})
            return
        check_resumable(settings)
    launch(settings, sink, resume=True)


def update_run(order: UpdateOrder, sink: EventSink) -> None:
    """Do a run again with other sites. Its folder may lie on a deployment's server."""
    if order.changes.get("engine", "ray") not in LOCAL_ENGINES and not Path(order.run).exists():
        connection = find_connection(order.changes["engine"])
        from fedcausal_app.engines.remote import update_remotely

        with _as_run_error():
            update_remotely(connection, order, sink)
        return
    from fedcausal_app.experiment.update import updated_settings

    with listening(sink):
        settings = updated_settings(order)
    launch(settings, sink)


def _write_missing_report(settings: Settings) -> None:
    """Write the report of a run that was stopped after it had written its result."""
    page, result = Path(settings.out, "report.html"), Path(settings.out, "result.json")
    is_current = page.exists() and page.stat().st_mtime >= result.stat().st_mtime
    if settings.report and not is_current:
        from fedcausal_app.experiment.stages import write_run_report

        write_run_report(settings)


def _run_here(settings: Settings, sink: EventSink, resume: bool) -> None:
    from fedcausal_app.datasets import open_data
    from fedcausal_app.datasets.splits.domains import DomainData

    with listening(sink):  # opening a dataset card may download its data
        try:
            data = open_data(settings)
        except InputError as error:
            if not resume:
                raise
            from fedcausal_app.experiment.checkpoint import load_origin

            caveat = load_origin(Path(settings.out, "checkpoint")).caveat
            raise InputError(f"{error} {caveat}".strip()) from error
        if not resume and isinstance(data, DomainData) and data.class_faults:
            raise data.class_faults[0]  # the roll call would too, but only after Ray has started
        from fedcausal_app.clients.encoding_time import announce_encoding  # imports torch
        from fedcausal_app.methods import registry

        registry.create(settings).check_backbone()
        if settings.start_from and not resume:
            from fedcausal_app.experiment.start_from import trained_on

            trained_on(Path(settings.start_from))
        announce_encoding([settings])
    if settings.engine == "inline":
        from fedcausal_app.engines.inline import run_inline

        run_inline(settings, sink, resume)
    else:
        from fedcausal_app.engines.simulation import run_simulation

        run_simulation(settings, len(data.sources), sink, resume)


@contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise as_run_error(error) from error
