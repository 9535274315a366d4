"""Show how far a site is with a long job, to whoever waits for the run."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Event = dict[str, Any]
Report = Callable[[Event], None]

# The `ray` engine sets this to a file, and shows the events that are appended there.
EVENTS_VARIABLE = "FEDCAUSAL_EVENTS"
_SECONDS_BETWEEN_LOG_LINES = 15

_listener: ContextVar[Report | None] = ContextVar("listener", default=None)


@contextmanager
def listening(report: Report) -> Iterator[None]:
    """Give `report` the events of the sites that run in this thread."""
    token = _listener.set(report)
    try:
        yield
    finally:
        _listener.reset(token)


def append_event(path: str, event: Event) -> None:
    with open(path, "ab", buffering=0) as file:  # one write, so that processes do not interleave
        file.write(f"{json.dumps(event)}\n".encode())


class Job:
    def __init__(self, text: str, total: int) -> None:
        self._text, self._total, self._done, self._logged = text, total, 0, time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        event = {"event": "job", "text": self._text, "done": self._done, "total": self._total}
        if report := _listener.get():
            report(event)
        elif path := os.environ.get(EVENTS_VARIABLE):
            append_event(path, event)
        elif time.monotonic() - self._logged > _SECONDS_BETWEEN_LOG_LINES:
            logging.getLogger("flwr").info("%s: %d/%d", self._text, self._done, self._total)
            self._logged = time.monotonic()
