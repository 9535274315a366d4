"""Submit a run to a deployment's SuperLink, and follow it to its end."""

import json
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from fedcausal_app.deployment.connection import Connection
from fedcausal_app.deployment.control import Control, controlling
from fedcausal_app.engines.bundle import write_app
from fedcausal_app.environment import scratch_folder
from fedcausal_app.errors import RunError, unknown
from fedcausal_app.events import EVENT_MARK, EventSink, pass_on
from fedcausal_app.methods import registry
from fedcausal_app.settings import Settings


def run_remotely(
    connection: Connection, settings: Settings, report: EventSink, resume: bool
) -> None:
    registry.create(settings)  # the server would find a fault too, but later
    with controlling(connection) as control:
        names = [node.name for node in control.nodes()]
        if names and all(names) and not resume:
            for name in settings.sites:
                if name not in names:
                    raise unknown("site", name, names)
            settings = settings.model_copy(update={"sites": settings.sites or tuple(sorted(names))})
        order = json.dumps({"settings": settings.to_flat(), "resume": resume})
        _follow(control, settings.algorithm, {"order": order}, report)


def resume_remotely(
    connection: Connection,
    folder: Path,
    changes: dict[str, Any],
    report: EventSink,
    trust_code: bool,
) -> None:
    """The folder lies on the server alone, where a user's own method must then be installed."""
    with controlling(connection) as control:
        order = json.dumps({"changes": changes, "trust-code": trust_code})
        config = {"resume": str(folder), "order": order}
        _follow(control, "fedavg", config, report)


def _follow(control: Control, method: str, config: dict[str, str], report: EventSink) -> None:
    with scratch_folder() as scratch:
        write_app(scratch / "app", method, config)
        run = control.start(scratch / "app")
    report(
        {
            "event": "note",
            "text": f"Submitted as Flower's run {run}. Its folder lies on the server.",
        }
    )
    other_lines: deque[str] = deque(maxlen=40)
    try:
        for line in control.log_lines(run):
            if not line.startswith(EVENT_MARK):
                other_lines.append(line)
            elif pass_on(json.loads(line.removeprefix(EVENT_MARK)), report):
                return
    except KeyboardInterrupt:
        with suppress(httpx.HTTPError):
            control.stop(run)
        raise
    text = "The ServerApp stopped before the run ended. `fedcausal resume` goes on with it."
    raise RunError(text, "\n".join(other_lines))
