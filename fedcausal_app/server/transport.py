"""Send messages, wait for their replies, and say whom the wait is for and what they are doing."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from flwr.app import Message
from flwr.serverapp import Grid

from fedcausal_app._flower.grids import is_remote, poll_pause
from fedcausal_app.common.events import duration, emit, tell
from fedcausal_app.common.names import some_of
from fedcausal_app.protocol.packing import pack, size_in_bytes, unpack
from fedcausal_app.protocol.replies import StatusReply
from fedcausal_app.protocol.requests import StatusRequest

_BYTES_AT_ONCE = 2**26
_MOST_PAUSES = 5
_FIRST_ASKED, _ASKED_EVERY, _SILENT_AFTER = 2, 10, 30  # seconds


class Reminder:
    """Tells the user whom the server waits for, ever less often."""

    def __init__(self, first: float) -> None:
        self._started, self._due = time.monotonic(), first

    def remind(self, whom: Iterable[str], why: str) -> None:
        """Give a note such as "Waiting for a, b to connect", if one is due."""
        waited = time.monotonic() - self._started
        if waited >= self._due:
            tell("note", f"Waiting for {some_of(whom)} {why} ({waited:.0f} s so far)")
            self._due = max(2 * waited, 15)


class Transport:
    """Sends messages through a Flower `Grid`, and counts their bytes."""

    def __init__(self) -> None:
        self.traffic = {"down": 0, "up": 0}  # bytes

    def send(
        self, grid: Grid, messages: Sequence[Message], timeout: float | None
    ) -> Iterator[Message]:
        """The replies that come in time, as they come. Each has its request's `group_id`."""
        if not messages:
            return
        self.traffic["down"] += size_in_bytes(messages)
        for reply in _replies(grid, messages, timeout):
            self.traffic["up"] += size_in_bytes([reply])
            yield reply


def _replies(grid: Grid, messages: Sequence[Message], timeout: float | None) -> Iterator[Message]:
    if pause := poll_pause(grid):
        yield from _poll(grid, messages, timeout, pause)
        return
    at_once = len(messages)
    if getattr(grid, "is_sequential", False):  # it would hold every reply before giving one
        at_once = max(_BYTES_AT_ONCE // max(size_in_bytes(messages[:1]), 1), 1)
    for start in range(0, len(messages), at_once):
        yield from grid.send_and_receive(messages[start : start + at_once], timeout=timeout)


def _push(grid: Grid, messages: Sequence[Message]) -> dict[str, Message]:
    """The messages that the grid took, by their id."""
    taken = set(grid.push_messages(messages))
    return {m.metadata.message_id: m for m in messages if m.metadata.message_id in taken}


def _poll(
    grid: Grid, messages: Sequence[Message], timeout: float | None, pause: float
) -> Iterator[Message]:
    if timeout:
        for message in messages:
            message.metadata.ttl = timeout + 1  # so that a site that returns does no stale work
    waiting = _push(grid, messages)
    started, reminder = time.monotonic(), Reminder(30)
    states = _SiteStates(grid, waiting.values()) if is_remote(grid) else None
    while waiting and (timeout is None or time.monotonic() - started < timeout):
        # Polls cost the SuperLink much, so a long wait has fewer.
        time.sleep(pause * min(max(time.monotonic() - started, 1), _MOST_PAUSES))
        for reply in grid.pull_messages(list(waiting)):
            if asked := waiting.pop(reply.metadata.reply_to_message_id, None):
                if states:
                    states.replied(asked.metadata.group_id)
                # The SuperLink answers in its own name for a node that has gone.
                yield Message(reply.error, reply_to=asked) if reply.has_error() else reply
        if waiting and states:
            states.poll()
            reminder.remind(states.waiting(), "to reply")


def tell_states(states: Mapping[str, str]) -> None:
    """Put these sites' states into the run's log, where `fedcausal status` finds them."""
    emit({"event": "sites", "states": dict(states), "time": time.time()})


def describe_status(status: StatusReply) -> str:
    """Such as "encoding 300 of 900"."""
    text = status.activity + (f" {status.done:,} of {status.total:,}" if status.total else "")
    if status.lacks_cpu:
        text += ", on a machine with too little CPU"
    if status.lacks_memory:
        text += ", on a machine that is out of memory"
    return text


class _SiteStates:
    """The states of the sites that were sent `messages`, until each has replied."""

    def __init__(self, grid: Grid, messages: Iterable[Message]) -> None:
        self._grid, started = grid, time.monotonic()
        self._nodes = {m.metadata.group_id: m.metadata.dst_node_id for m in messages}
        self._states = dict.fromkeys(self._nodes, "asked")
        self._heard = dict.fromkeys(self._nodes, started)
        self._asked: dict[str, str] = {}  # a message's id: its site
        self._due, self._has_told = started + _FIRST_ASKED, False

    def replied(self, site: str) -> None:
        """The site has answered its request."""
        self._nodes.pop(site, None)
        if self._has_told:
            tell_states({site: "idle"})

    def poll(self) -> None:
        """Collect the answers that have come, and ask again if that is due."""
        for reply in self._grid.pull_messages(list(self._asked)) if self._asked else ():
            site = self._asked.pop(reply.metadata.reply_to_message_id, "")
            with suppress(Exception):  # a node can send anything, or have no such handler
                self._set(site, describe_status(unpack(StatusReply, reply.content)))
                self._heard[site] = time.monotonic()
        if (now := time.monotonic()) < self._due:
            return
        self._due, messages = now + _ASKED_EVERY, []
        for site, node in self._nodes.items():
            if (silence := now - self._heard[site]) > _SILENT_AFTER:
                self._set(site, f"silent for {duration(silence)}")
            if site not in self._asked.values():
                content, kind = pack(StatusRequest()), StatusRequest.kind
                messages.append(Message(content, node, kind, group_id=site, ttl=_SILENT_AFTER))
        pushed = _push(self._grid, messages) if messages else {}
        self._asked |= {key: message.metadata.group_id for key, message in pushed.items()}

    def waiting(self) -> list[str]:
        """Each site that has not replied, with its state."""
        return [f"{site} ({self._states[site]})" for site in self._nodes]

    def _set(self, site: str, state: str) -> None:
        if site in self._nodes and state != self._states[site]:
            self._states[site], self._has_told = state, True
            tell_states({site: state})
