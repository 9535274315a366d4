"""Submit a run to a deployment's SuperLink, and follow it to its end."""

import json
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from fedcausal_app._flower.control import Control
from fedcausal_app._flower.environment import scratch_folder
from fedcausal_app.common.events import EVENT_MARK, Event, EventSink, pass_on
from fedcausal_app.deployment.connection import Connection
from fedcausal_app.deployment.control import controlling
from fedcausal_app.engines.bundle import write_app
from fedcausal_app.errors import RunError, unknown
from fedcausal_app.experiment.orders import (
    CountOrder,
    EvaluateOrder,
    Order,
    ResumeOrder,
    TrainOrder,
    UpdateOrder,
)
from fedcausal_app.methods import registry
from fedcausal_app.settings import Settings


def run_remotely(
    connection: Connection,
    settings: Settings,
    sink: EventSink,
    resume: bool = False,
    is_dry: bool = False,
) -> None:
    """Submit a run and wait for its end. Unless `settings` name sites, it uses all registered."""
    registry.create(settings)  # checks the method here, sooner than the server would
    with controlling(connection) as control:
        given = (settings if resume else _with_members(settings, connection, control)).given()
        order = TrainOrder(given, resume=resume, is_dry=is_dry, registered=_names(control))
        _submit(control, connection, order, sink, settings.algorithm)


def resume_remotely(
    connection: Connection, run: Path, changes: dict[str, Any], sink: EventSink, trust_code: bool
) -> None:
    """Resume a run whose folder is only on the server. A user's method must be installed there."""
    with controlling(connection) as control:
        order = ResumeOrder(str(run), changes, trust_code, _names(control))
        _submit(control, connection, order, sink)


def update_remotely(connection: Connection, order: UpdateOrder, sink: EventSink) -> None:
    """Update a run whose folder is only on the server."""
    with controlling(connection) as control:
        _with_sites(Settings.parse({"sites": order.add}), control)  # refuses a stranger
        _submit(control, connection, replace(order, classes=connection.classes), sink)


def count_remotely(connection: Connection, settings: Settings, sink: EventSink) -> dict[str, Any]:
    """Submit a run that only calls the roll, and return the sites' class counts."""
    with controlling(connection) as control:
        order = CountOrder(_with_members(settings, connection, control).given())
        return dict(_submit(control, connection, order, sink)["found"])


def evaluate_remotely(
    connection: Connection, model: Path, settings: Settings, sink: EventSink
) -> dict[str, Any]:
    """Submit a run that only scores a model on the server's disk, and return the sites' scores."""
    with controlling(connection) as control:
        order = EvaluateOrder(str(model), _with_members(settings, connection, control).given())
        return dict(_submit(control, connection, order, sink)["found"])


def _names(control: Control) -> list[str]:
    return [node.name for node in control.nodes()]


def _with_members(settings: Settings, connection: Connection, control: Control) -> Settings:
    """The settings with the federation's sites and classes, where they name none."""
    classes = settings.classes or connection.classes
    return _with_sites(settings, control).model_copy(update={"classes": classes})


def _with_sites(settings: Settings, control: Control) -> Settings:
    names = _names(control)
    if not (names and all(names)):
        return settings
    for name in settings.sites:
        if name not in names:
            raise unknown("site", name, names)
    return settings.model_copy(update={"sites": settings.sites or tuple(sorted(names))})


def _submit(
    control: Control, connection: Connection, order: Order, sink: EventSink, method: str = ""
) -> Event:
    """Start a run, relay the events in its log, and return the last. Ctrl-C stops the run."""
    with scratch_folder() as scratch:
        write_app(scratch / "app", order, method)
        run = control.start(scratch / "app", connection.federation)
    text = f"Submitted as Flower's run {run}. Its files stay on the server."
    sink({"event": "note", "text": text})
    other_lines: deque[str] = deque(maxlen=40)
    try:
        for line in control.log_lines(run):
            if not line.startswith(EVENT_MARK):
                other_lines.append(line)
            elif pass_on(event := json.loads(line.removeprefix(EVENT_MARK)), sink):
                return dict(event)
    except KeyboardInterrupt:
        with suppress(httpx.HTTPError):
            control.stop(run)
        raise
    text = "The ServerApp stopped before the run ended. `fedcausal resume` goes on with it."
    raise RunError(text, "\n".join(other_lines))
