"""The roll call: which sites there are, and on which node each of them is now."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from flwr.app import Message
from flwr.serverapp import Grid
from flwr.superlink.grid import HttpGrid
from pydantic import Field, TypeAdapter

from fedcausal_app import wire
from fedcausal_app.errors import InputError, RunError, one_line
from fedcausal_app.events import tell
from fedcausal_app.names import some_of
from fedcausal_app.plan import Plan
from fedcausal_app.server.transport import Reminder, Transport
from fedcausal_app.wire import Parcel

DEPLOYED_TIMEOUT = 3600.0  # seconds
_STOCK_CLIENT = (
    "A node runs a ClientApp that is not fedcausal's, and this strategy changes how sites train. "
    "Wrap your network with fedcausal_app.clients.own.client_app, or keep your ClientApp and "
    "use the strategy RobustFedAvg or FedOMG."
)
Count = Annotated[int, Field(strict=True, ge=0, le=10**9)]


@dataclass(frozen=True)
class SiteInfo:
    """What a site tells the server at the roll call."""

    name: Annotated[str, Field(min_length=1)]
    role: Literal["source", "target"]
    domain: str
    counts: dict[str, dict[str, Count]]  # split: class: images
    skipped: dict[str, str]
    warnings: list[str]
    device: str
    precision: str
    threads: int
    fingerprint: str = ""  # of its images

    @property
    def classes(self) -> set[str]:
        return {name for counts in self.counts.values() for name in counts}


@dataclass(frozen=True)
class _Answer:
    sites: list[SiteInfo]
    partitions: Annotated[int, Field(ge=1)] | None  # how many nodes a simulation has


class NodeRegistry:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.sites: dict[str, SiteInfo] = {}
        self.nodes: dict[str, int] = {}
        self._asked: set[int] = set()
        self._partitions: int | None = None

    @property
    def is_deployed(self) -> bool:
        return self._partitions is None

    def call(self, grid: Grid, known: Collection[str] = ()) -> None:
        """Ask nodes as they appear, until all have answered.

        A run that has begun has `known` sites, and goes on without those that stay away.
        """
        wanted = set(known or self._plan.settings.sites)
        patience, reminder = self._plan.settings.connect_timeout, Reminder(5)
        deadline = time.monotonic() + patience
        longest = max(
            patience, self._plan.settings.round_timeout or 0, DEPLOYED_TIMEOUT
        )  # to encode
        while True:
            for fault in self._ask_newcomers(
                grid, wanted, longest if isinstance(grid, HttpGrid) else None
            ):
                raise fault
            if not (missing := self._missing(wanted)):
                return
            if time.monotonic() > deadline:
                if known and self.is_deployed:
                    return
                raise RunError(
                    f"Gave up waiting for {some_of(missing)} to connect after {patience:g} s. "
                    "Start what is missing, raise 'connect-timeout', or name fewer 'sites'."
                )
            reminder.remind(missing, "to connect")
            time.sleep(0.2)

    def connected(self, grid: Grid, known: Collection[str]) -> set[str]:
        """The known sites that can be reached now, also through a node that is new."""
        if not self.is_deployed:
            return set(self.nodes)
        for fault in self._ask_newcomers(
            grid, known, self._plan.settings.round_timeout or DEPLOYED_TIMEOUT
        ):
            tell("warning", str(fault))
        online = set(grid.get_node_ids())
        return {site for site, node in self.nodes.items() if node in online}

    def _missing(self, wanted: set[str]) -> set[str]:
        if self._partitions is not None:
            short = self._partitions - len(self._asked)
            return {f"{short} of {self._partitions} nodes"} if short > 0 else set()
        return wanted - self.sites.keys() if wanted or self.sites else {"the first site"}

    def _ask_newcomers(
        self, grid: Grid, wanted: Collection[str], timeout: float | None
    ) -> list[Exception]:
        online = _registered_names(grid)
        self._asked &= online.keys()  # a node that returns is asked again if it never answered
        new = [
            node
            for node, name in online.items()
            if node not in self._asked
            and node not in self.nodes.values()
            and not (name and wanted and name not in wanted)
        ]
        request = Parcel({"plan": self._plan.to_json()})
        labels = {node: online[node] or f"node {node}" for node in new}
        messages = [Message(request.pack(), n, wire.ROLL_CALL, group_id=labels[n]) for n in new]
        faults: list[Exception] = []
        for reply in Transport().send(grid, messages, timeout):
            self._asked.add(node := reply.metadata.src_node_id)
            try:
                self._admit(reply, online, wanted)
            except (InputError, RunError) as fault:
                if reply.has_error() and node not in grid.get_node_ids():
                    continue  # it left in the meantime
                faults.append(fault)
        return faults

    def _admit(self, reply: Message, online: dict[int, str], wanted: Collection[str]) -> None:
        node = reply.metadata.src_node_id
        registered = online[node]
        sender = f"Site {registered!r}" if registered else "The roll call"
        if reply.has_error():
            if "No query function registered" in (reply.error.reason or ""):
                raise InputError(_STOCK_CLIENT)
            fault = wire.unpack_error(reply.error, sender)
            is_unnamed = registered and isinstance(fault, InputError) and sender not in str(fault)
            raise InputError(f"{sender}: {fault}") if is_unnamed else fault
        try:
            answer = TypeAdapter(_Answer).validate_python(Parcel.unpack(reply.content).info)
        except Exception as error:
            reason = one_line(error)[:200]
            raise RunError(f"{sender} got an answer that cannot be read ({reason}).") from error
        self._partitions = self._partitions or answer.partitions
        sites = [s for s in answer.sites if answer.partitions or _is_wanted(s.name, wanted)]
        for site in answer.sites if registered else ():
            if not _is_wanted(site.name, [registered]):
                raise InputError(
                    f"The node with the key of {registered!r} calls itself {site.name!r}, and is "
                    "refused. Correct 'name' in its profile."
                )
        for site in sites:
            if self.nodes.get(site.name, node) in online.keys() - {node}:
                raise InputError(
                    f"Two nodes claim the name {site.name!r}, and the second is refused. "
                    "Stop one, or change 'name' in its profile."
                )
        self.sites |= {site.name: site for site in sites}
        self.nodes |= {site.name: node for site in sites}


def _is_wanted(site: str, wanted: Iterable[str]) -> bool:
    """A deployed site's own test images count as the target `name/test`."""
    return not wanted or site.partition("/")[0] in wanted or site in wanted


def _registered_names(grid: Grid) -> dict[int, str]:
    """The nodes that are online, with the name under which each one's key is registered."""
    if isinstance(grid, HttpGrid):
        return {node.node_id: node.name for node in grid.get_nodes()}
    return dict.fromkeys(grid.get_node_ids(), "")
