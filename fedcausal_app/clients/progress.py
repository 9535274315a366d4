"""What a site is busy with. Its worker notes that in a file, and its node tells the server."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from fedcausal_app.common.events import Event
from fedcausal_app.protocol import requests
from fedcausal_app.protocol.replies import Activity, StatusReply
from fedcausal_app.stored.files import atomic

_ACTIVITIES: dict[str, Activity] = {
    requests.RollCall.kind: "starting",
    requests.TrainRequest.kind: "training",
    requests.ValidationRequest.kind: "validating",
    requests.TestRequest.kind: "testing",
    requests.Delivery.kind: "scoring the model",
}
_JOBS: dict[str, Activity] = {"Reading": "reading", "Encoding": "encoding"}
_OVERLOADED, _LEAST_FREE_MEMORY = 3, 0.05  # processes that wait for each core, and a share


class Progress:
    """The file `progress.json` in a site's state."""

    def __init__(self, state: Path) -> None:
        self._path = state / "progress.json"
        self._activity: Activity = "idle"

    def begin(self, kind: str | None) -> None:
        """At the node: work on a request of this kind begins, or without one it has ended."""
        self._activity = _ACTIVITIES.get(kind, "computing") if kind else "idle"
        with suppress(OSError):
            self._path.unlink()

    def note(self, event: Event, may_count: bool) -> None:
        """At the worker: a job has advanced. Its counts are withheld under a privacy mode."""
        activity = _JOBS.get(event["text"].partition(" ")[0])
        with suppress(OSError):  # progress is not worth a failure
            if not activity or event["done"] == event["total"]:
                return self._path.unlink()
            counts: dict[str, Any] = {
                key: event[key] if may_count else 0 for key in ("done", "total")
            }
            with atomic(self._path, sole_writer=True, durable=False) as scratch:
                scratch.write_text(StatusReply(activity=activity, **counts).model_dump_json())
        return None

    def read(self, is_this_run: bool) -> StatusReply:
        """At the node: the reply to a `StatusRequest`."""
        status = StatusReply(activity=self._activity if is_this_run else "busy with another run")
        with suppress(OSError, ValueError):
            status = (
                StatusReply.model_validate_json(self._path.read_bytes()) if is_this_run else status
            )
        memory = psutil.virtual_memory()
        return status.replace(
            lacks_cpu=psutil.getloadavg()[0] > _OVERLOADED * (os.cpu_count() or 1),
            lacks_memory=memory.available < _LEAST_FREE_MEMORY * memory.total,
        )
