"""Send messages, wait for their replies, and say whom the wait is for."""

import time
from collections.abc import Iterable, Iterator, Sequence

from flwr.app import Message
from flwr.serverapp import Grid

from fedcausal_app._flower.grids import is_remote, poll_pause
from fedcausal_app.common.events import tell
from fedcausal_app.common.names import some_of
from fedcausal_app.protocol.packing import size_in_bytes
from fedcausal_app.server.site_states import SiteStates

_BYTES_AT_ONCE = 2**26
_MOST_PAUSES = 5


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


def _poll(
    grid: Grid, messages: Sequence[Message], timeout: float | None, pause: float
) -> Iterator[Message]:
    if timeout:
        for message in messages:
            message.metadata.ttl = timeout + 1  # so that a site that returns does no stale work
    pushed = set(grid.push_messages(messages))
    waiting = {m.metadata.message_id: m for m in messages if m.metadata.message_id in pushed}
    started, reminder = time.monotonic(), Reminder(30)
    states = SiteStates(grid, waiting.values()) if is_remote(grid) else None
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
