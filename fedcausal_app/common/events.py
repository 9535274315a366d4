"""Progress, notes and warnings, as events that reach the user from any site or process."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from fedcausal_app.errors import InputError, RunError

Event = dict[str, Any]
EventSink = Callable[[Event], None]

# The `ray` engine sets this to a file, and shows the events that are appended there.
EVENTS_VARIABLE = "FEDCAUSAL_EVENTS"
EVENT_MARK = "fedcausal-event "  # starts an event's line in a deployed ServerApp's log
_SECONDS_BETWEEN_EVENTS = 0.1
_SECONDS_BETWEEN_LOG_LINES = 15

_listener: ContextVar[EventSink | None] = ContextVar("listener", default=None)


def listening(sink: EventSink) -> AbstractContextManager[None]:
    """Give `sink` the events of the sites that run in this thread."""
    return assigned(_listener, sink)


def emit(event: Event) -> None:
    """Give an event to the listener, if there is one."""
    if sink := _listener.get():
        sink(event)


def tell(kind: str, text: str) -> None:
    """Give the user a `note` or a `warning`."""
    if sink := _listener.get():
        sink({"event": kind, "text": text})
    else:
        logging.getLogger("flwr").log(logging.INFO if kind == "note" else logging.WARNING, text)


@cache
def warn_once(text: str) -> None:
    """Give a warning once per process, and not again for each site, round or run."""
    tell("warning", text)


def append_event(path: str, event: Event) -> None:
    """Append an event to a file as one JSON line, for another process to read."""
    with open(path, "ab", buffering=0) as file:  # one write, so that processes do not interleave
        file.write(f"{json.dumps(event)}\n".encode())


def print_event(event: Event) -> None:
    """Print an event as a marked line, which the user's process finds in the ServerApp's log."""
    print(f"{EVENT_MARK}{json.dumps(event)}", flush=True)


def pass_on(event: Event, sink: EventSink) -> bool:
    """Forward another process's event, or raise its error. Returns whether the run has ended."""
    if event["event"] == "bad-input":
        raise InputError(event["text"])
    if event["event"] == "failed":
        raise RunError(event["text"], event["details"])
    sink(event)
    return bool(event["event"] in ("finished", "counted", "planned"))


class Job:
    """A long task of `total` steps, whose progress the user sees."""

    def __init__(self, text: str, total: int, unit: str = "images") -> None:
        self._event: Event = {"event": "job", "text": text, "done": 0, "total": total, "unit": unit}
        self._told = self._logged = time.monotonic()

    def advance(self, count: int) -> None:
        """Count `count` more steps as done, and report the progress at a limited rate."""
        event = self._event
        now = time.monotonic()
        event["done"] += count
        if now - self._told < _SECONDS_BETWEEN_EVENTS and event["done"] != event["total"]:
            return
        self._told = now
        if sink := _listener.get():
            sink(dict(event))
        elif path := os.environ.get(EVENTS_VARIABLE):
            append_event(path, event)
        elif now - self._logged > _SECONDS_BETWEEN_LOG_LINES:
            logging.getLogger("flwr").info("%(text)s: %(done)d/%(total)d %(unit)s", event)
            self._logged = now


def duration(seconds: float) -> str:
    """A rough length of time, such as "4 min"."""
    if seconds < 60:
        return f"{max(round(seconds), 1)} s"
    return f"{seconds / 60:.0f} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} hours"


@contextmanager
def assigned(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Set `variable` to `value` within the block, and restore it afterwards."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
