"""Ask the sites that keep the server waiting what they are doing, and tell the operator."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from flwr.app import Message
from flwr.serverapp import Grid

from fedcausal_app.common.events import duration, emit
from fedcausal_app.protocol.packing import pack, unpack
from fedcausal_app.protocol.replies import StatusReply
from fedcausal_app.protocol.requests import StatusRequest

_FIRST_ASKED, _ASKED_EVERY, _SILENT_AFTER = 2, 10, 30  # seconds


def tell_states(states: Mapping[str, str]) -> None:
    """Put these sites' states into the run's log, where `fedcausal status` finds them."""
    emit({"event": "sites", "states": dict(states), "time": time.time()})


def describe_status(status: StatusReply) -> str:
    """Such as "encoding 300 of 900"."""
    text = status.activity + (f" {status.done:,} of {status.total:,}" if status.total else "")
    text += ", on a machine with too little CPU" * status.lacks_cpu
    return text + ", on a machine that is out of memory" * status.lacks_memory


class SiteStates:
    """The states of the sites that were sent `messages`, until each has replied."""

    def __init__(self, grid: Grid, messages: Iterable[Message]) -> None:
        self._grid, started = grid, time.monotonic()
        self._nodes = {one.metadata.group_id: one.metadata.dst_node_id for one in messages}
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
        pushed = set(self._grid.push_messages(messages)) if messages else set()
        sent = (one.metadata for one in messages if one.metadata.message_id in pushed)
        self._asked |= {one.message_id: one.group_id for one in sent}

    def waiting(self) -> list[str]:
        """Each site that has not replied, with its state."""
        return [f"{site} ({self._states[site]})" for site in self._nodes]

    def _set(self, site: str, state: str) -> None:
        if site in self._nodes and state != self._states[site]:
            self._states[site], self._has_told = state, True
            tell_states({site: state})
