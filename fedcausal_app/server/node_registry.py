"""The roll call: which sites there are, and on which node each of them is now."""

import re
import time
from collections.abc import Collection, Iterable, Mapping

from flwr.app import Message
from flwr.serverapp import Grid

from fedcausal_app._flower.grids import NO_HANDLER, is_remote, registered_names
from fedcausal_app.common.events import tell
from fedcausal_app.common.names import some_of
from fedcausal_app.errors import InputError, RunError, one_line
from fedcausal_app.planning.plan import Plan
from fedcausal_app.protocol.failures import AWAITS_APPROVAL, DECLINED, unpack_error
from fedcausal_app.protocol.packing import VersionError, pack, unpack
from fedcausal_app.protocol.replies import RollCallReply, SiteInfo
from fedcausal_app.protocol.requests import RollCall
from fedcausal_app.server.transport import Reminder, Transport, tell_states

DEPLOYED_TIMEOUT = 3600.0  # seconds
_SECONDS_BETWEEN_ASKING = 3
_STOCK_CLIENT = (
    "A node runs a ClientApp that is not fedcausal's, and this strategy changes how sites train. "
    "Wrap your network with fedcausal_app.clients.own.client_app, or keep your ClientApp and "
    "use the strategy RobustFedAvg or FedOMG."
)


class NodeRegistry:
    """Asks each Flower node which sites it hosts, and remembers the answers."""

    def __init__(self, plan: Plan, declined: Mapping[str, str]) -> None:
        self.declined = dict(declined)  # site: why, as a sentence
        self._undecided: dict[str, str] = {}  # the same, for those that await approval
        self._plan, self._is_new_run = plan, False
        self.sites: dict[str, SiteInfo] = {}
        self.nodes: dict[str, int] = {}
        self._asked: set[int] = set()
        self._partitions: int | None = None

    @property
    def is_deployed(self) -> bool:
        """Whether the nodes are real machines. Simulated ones say how many they are."""
        return self._partitions is None

    def call(self, grid: Grid, known: Collection[str] = ()) -> None:
        """Ask nodes as they appear, until all have answered.

        A run that has begun has `known` sites, and goes on without those that stay away.
        """
        self._is_new_run = not known
        wanted = set(known or self._plan.settings.sites)
        patience, reminder = self._plan.settings.connect_timeout, Reminder(5)
        deadline = time.monotonic() + patience
        # A site's first answer waits for it to read and encode all of its images.
        longest = max(patience, self._plan.settings.round_timeout or 0, DEPLOYED_TIMEOUT)
        while True:
            if faults := self._ask_newcomers(grid, wanted, longest if is_remote(grid) else None):
                raise faults[0]
            if time.monotonic() > deadline:
                for site, why in [*self._undecided.items()]:
                    self._decline(site, f"{why} It gave none within {patience:g} s.")
            if not (missing := self._missing(wanted)):
                return
            if time.monotonic() > deadline:
                if known and self.is_deployed:
                    return
                raise RunError(
                    f"Gave up waiting for {some_of(missing)} to connect after {patience:g} s. "
                    "Start what is missing, raise 'connect-timeout', or name fewer 'sites'."
                )
            why = "to approve" if missing <= self._undecided.keys() else "to connect"
            reminder.remind(missing, why)
            time.sleep(_SECONDS_BETWEEN_ASKING if self._undecided else 0.2)

    def connected(self, grid: Grid, known: Collection[str]) -> set[str]:
        """The known sites that can be reached now, also through a node that is new."""
        if not self.is_deployed:
            return set(self.nodes)
        self._is_new_run = False
        timeout = self._plan.settings.round_timeout or DEPLOYED_TIMEOUT
        for fault in self._ask_newcomers(grid, known, timeout):
            tell("warning", str(fault))
        online = set(grid.get_node_ids())
        return {site for site, node in self.nodes.items() if node in online}

    def _missing(self, wanted: set[str]) -> set[str]:
        if self._partitions is not None:
            short = self._partitions - len(self._asked)
            return {f"{short} of {self._partitions} nodes"} if short > 0 else set()
        if not (wanted or self.sites or self.declined or self._undecided):
            return {"the first site"}
        silent = wanted - self.sites.keys() - self.declined.keys()
        awaited = {site for site in silent if site.partition("/")[0] not in self.declined}
        return awaited | self._undecided.keys()

    def _decline(self, site: str, why: str) -> None:
        self._undecided.pop(site, None)
        if site not in self.declined:
            tell("warning", f"{why} It takes no part.")
        self.declined[site] = why
        tell_states({site: "declined"})

    def _ask_newcomers(
        self, grid: Grid, wanted: Collection[str], timeout: float | None
    ) -> list[Exception]:
        online = registered_names(grid)
        self._asked &= online.keys()  # a node that returns is asked again if it never answered
        new = [
            node
            for node, name in online.items()
            if node not in self._asked
            and node not in self.nodes.values()
            and name not in self.declined
            and not (name and wanted and name not in wanted)
        ]
        request = RollCall(plan=self._plan.to_json(), is_new_run=self._is_new_run)
        labels = {node: online[node] or f"node {node}" for node in new}
        messages = [Message(pack(request), n, request.kind, group_id=labels[n]) for n in new]
        faults: list[Exception] = []
        for reply in Transport().send(grid, messages, timeout):
            node = reply.metadata.src_node_id
            code, why = (reply.error.code, reply.error.reason) if reply.has_error() else (0, "")
            why = (why or "").partition("\n")[0][:1000]
            if code == AWAITS_APPROVAL:  # it is asked again
                if labels[node] not in self._undecided:
                    tell("note", why)
                self._undecided[labels[node]] = why
                tell_states({labels[node]: "awaiting approval"})
                continue
            self._asked.add(node)
            if self._undecided.pop(labels[node], None):
                tell_states({labels[node]: "idle"})
            if code == DECLINED:
                # A node that has no registered name gives its own in the reason.
                named = re.match(r"Site '([\w.-]+)'", why)
                self._decline(named[1] if named and not online[node] else labels[node], why)
                continue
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
        answer = _read_answer(reply, registered)
        self._partitions = self._partitions or answer.partitions
        sites = [s for s in answer.sites if answer.partitions or _is_wanted(s.name, wanted)]
        for site in answer.sites:
            if registered and not _is_wanted(site.name, [registered]):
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


def _read_answer(reply: Message, registered: str) -> RollCallReply:
    sender = f"Site {registered!r}" if registered else "The roll call"
    fault: Exception
    if reply.has_error():
        if NO_HANDLER in (reply.error.reason or ""):
            raise InputError(_STOCK_CLIENT)
        fault = unpack_error(reply.error, sender)
    else:
        try:
            return unpack(RollCallReply, reply.content)
        except VersionError as error:
            fault = error
        except Exception as error:  # a node can send anything
            reason = one_line(error)[:200]
            raise RunError(f"{sender} got an answer that cannot be read ({reason}).") from error
    if registered and isinstance(fault, InputError) and sender not in str(fault):
        raise InputError(f"{sender}: {fault}")
    raise fault
