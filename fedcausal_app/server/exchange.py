"""Requests to sites, and their replies once checked. A bad or missing one is left out and named."""

from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedcausal_app._flower.grids import ABSENCES, NO_REPLY
from fedcausal_app.common.arrays import Arrays, sha256
from fedcausal_app.common.events import tell
from fedcausal_app.errors import one_line
from fedcausal_app.methods import registry
from fedcausal_app.methods.rounds import ServerState, Shapes
from fedcausal_app.protocol import replies, requests
from fedcausal_app.protocol.failures import SITE_FAILED, unpack_error
from fedcausal_app.protocol.packing import FlatArrays, pack, unpack
from fedcausal_app.server import checks
from fedcausal_app.server.federation import Federation
from fedcausal_app.server.node_registry import DEPLOYED_TIMEOUT
from fedcausal_app.server.replies import Replies, ReplyStore
from fedcausal_app.server.transport import Transport

Requests = Mapping[str, requests.SiteRequest]  # by site
BySite = Mapping[str, Arrays]  # what a site gets beside the broadcast


class Exchange:
    """One request to each of some sites: `messages`, `send` and `read`, or `gather` for all three.

    A site answers in `clients.handlers.respond`. `frozen` names the weights that do not train,
    which it is sent once at most.
    """

    def __init__(
        self, federation: Federation, frozen: Collection[str], timeout: float | None = None
    ) -> None:
        self.federation, self._settings = federation, federation.plan.settings
        timeout = self._settings.round_timeout or timeout
        self._timeout = timeout or (DEPLOYED_TIMEOUT if federation.is_deployed else None)
        self.mixed_up: dict[str, list[int]] = {}  # site: classes whose labels look swapped there
        self._frozen = set(frozen)
        self._holds: dict[str, str] = {}  # site: the hash of the frozen weights that it has
        self._transport, self._away = Transport(), set[str]()
        self._usual_extras: checks.ArrayLayout = frozenset()
        self._faults: dict[str, dict[str, str]] = {"absent": {}, "rejected": {}}

    def take_log(self) -> dict[str, Any]:
        """The traffic and the faults since this was last called."""
        log = {"bytes": self._transport.traffic, **self._faults}
        self._transport, self._faults = Transport(), {"absent": {}, "rejected": {}}
        return log

    def quorum_of(self, asked: int) -> int:
        """How many of so many sites must answer."""
        return self._settings.quorum_of(asked)

    def gather(
        self,
        grid: Grid,
        asked: Requests,
        state: ServerState,
        shapes: Shapes | None = None,
        own: BySite | None = None,
    ) -> Replies[Any]:
        """Send each site its request with the state's weights, and return the checked replies."""
        return self.read(self.send(grid, self.messages(grid, asked, state, own)), shapes)

    def messages(
        self, grid: Grid, asked: Requests, state: ServerState, own: BySite | None = None
    ) -> list[Message]:
        """Wait for enough sites, and return a message for each one that is connected."""
        self._asked, self._weights = asked, state.weights
        training = [
            site for site, request in asked.items() if isinstance(request, requests.TrainRequest)
        ]
        vital = training or list(asked)
        # A round can do without some sources, but a target has only one chance.
        needed = (
            self.quorum_of(len(vital)) if asked.keys() & self.federation.sources else len(vital)
        )
        self.federation.wait_for_sites(grid, vital, needed)

        frozen = {name: array for name, array in state.weights.items() if name in self._frozen}
        digest = self._hand_over(grid, list(asked), frozen) if frozen else ""
        weights = {name: array for name, array in state.weights.items() if name not in frozen}
        terms = self._privacy_terms() | {"frozen_sha256": digest}
        groups: dict[int, tuple[Arrays, dict[str, requests.SiteRequest]]] = {}
        for site, request in asked.items():  # sites with the same arrays share one copy of them
            arrays = (own or {}).get(site)
            groups.setdefault(id(arrays), (arrays or {}, {}))[1][site] = request
        return [
            message
            for arrays, group in groups.values()
            for message in self._address(group, weights, state.broadcast | arrays, terms)
        ]

    def send(self, grid: Grid, messages: Iterable[Message]) -> Iterable[Message]:
        """The replies that come in time. The messages leave when the first is read."""
        return self._transport.send(grid, list(messages), self._timeout)

    def read(self, messages: Iterable[Message], shapes: Shapes | None = None) -> Replies[Any]:
        """Check the replies to the latest `messages`. Sums must have `shapes`, if given."""
        received = self._open(messages, self._asked, shapes)
        if self._settings.algorithm in registry.METHODS:  # a user's may differ from site to site
            self._reject_odd_layouts(received, shapes)
        self._faults["absent"] |= received.absent
        self._faults["rejected"] |= received.rejected
        lost = received.absent | received.rejected
        for site in sorted(lost.keys() - self._away):
            tell("warning", f"Site {site!r} is left out: {lost[site].rstrip('.')}.")
        for site in sorted(self._away & received.good.keys()):
            tell("note", f"Site {site!r} takes part again.")
        self._away = (self._away | lost.keys()) - received.good.keys()
        self._holds = {site: held for site, held in self._holds.items() if site not in lost}
        return received

    def _privacy_terms(self) -> dict[str, Any]:
        """The fields that a privacy mode sets in the requests at hand."""
        return {}

    def _optional_weights(self) -> Container[str]:
        """The weights that an update may leave out."""
        return self._frozen

    def _hand_over(self, grid: Grid, sites: list[str], frozen: Arrays) -> str:
        """Send the frozen weights to the sites that say that they lack them. Returns their hash."""
        digest = sha256(frozen)
        sites = [site for site in sites if self._holds.get(site) != digest]
        for weights in ({}, frozen):
            if asked := dict.fromkeys(sites, requests.FrozenWeightsRequest(frozen_sha256=digest)):
                messages = self._address(asked, weights, {}, {})
                received = self._open(
                    self._transport.send(grid, messages, self._timeout), asked, None
                )
                self._holds |= {
                    site: digest for site, reply in received.good.items() if reply.is_held
                }
                sites = [site for site, reply in received.good.items() if not reply.is_held]
        return digest

    def _address(
        self, asked: Requests, weights: Arrays, broadcast: Arrays, terms: Mapping[str, Any]
    ) -> list[Message]:
        federation, messages = self.federation, []
        shared = FlatArrays.of(requests.SiteRequest(weights=weights, broadcast=broadcast).arrays())
        common = {"plan": federation.plan.to_json(), "classes": federation.classes, **terms}
        for site, request in asked.items():
            if (node := federation.node_of(site)) is not None:
                fingerprint = federation.sites[site].fingerprint
                addressed = request.replace(site=site, fingerprint=fingerprint, **common)
                messages.append(Message(pack(addressed, shared), node, request.kind, group_id=site))
        return messages

    def _open(
        self, messages: Iterable[Message], asked: Requests, shapes: Shapes | None
    ) -> Replies[Any]:
        """Open each reply as it comes, so that many never lie in memory together."""
        received, store = Replies[Any](), ReplyStore()
        nodes = {site: self.federation.node_of(site) for site in asked}
        for message in messages:
            site = message.metadata.group_id
            if nodes.get(site) != message.metadata.src_node_id:  # not asked, or a second reply
                continue
            del nodes[site]
            if message.has_error():
                self._note_error(site, message, received)
                continue
            try:
                reply = unpack(asked[site].reply_type, message.content)
                fault = self._find_fault(asked[site], reply, shapes)
            except Exception as error:  # a site can send anything
                fault = f"its reply cannot be read ({one_line(error)})"
            if fault:
                received.rejected[site] = fault[:300]
            else:
                received.good[site] = reply.with_arrays(store.keep(reply.arrays()))
        for site, node in nodes.items():
            received.absent[site] = "it is not connected" if node is None else NO_REPLY

        def in_order(by_site: dict[str, Any]) -> dict[str, Any]:
            return {site: by_site[site] for site in asked if site in by_site}

        return Replies(
            *map(in_order, (received.good, received.absent, received.rejected, received.details))
        )

    def _note_error(self, site: str, message: Message, received: Replies[Any]) -> None:
        code = message.error.code
        # A simulation's own faults must not pass for a site's, or it would not repeat.
        if not self.federation.is_deployed and code != SITE_FAILED and code not in ABSENCES:
            raise unpack_error(message.error, f"Site {site!r}")
        summary, _, received.details[site] = (message.error.reason or "it failed").partition("\n")
        received.absent[site] = ABSENCES.get(code, summary[:300])

    def _find_fault(
        self, request: requests.SiteRequest, reply: replies.Reply, shapes: Shapes | None
    ) -> str | None:
        faults = [checks.fault_in_values(reply.arrays())]
        if isinstance(reply, replies.TrainReply):
            optional = self._optional_weights()
            faults.append(checks.fault_in_layout(reply.weights, self._weights, optional))
            faults.append(checks.fault_in_metrics(reply.losses))
            faults.append(checks.fault_in_metrics({"seconds": reply.seconds}))
        is_asked = not isinstance(request, requests.TrainRequest) or request.with_validation
        is_allowed = self.federation.policy.allows(replies.ValidationReply)
        if isinstance(reply, replies.ValidationReply) and is_asked and is_allowed:
            faults.append(checks.fault_in_scores(reply.validation))
        if isinstance(reply, replies.TestReply):
            faults += (
                checks.fault_in_scores(scores, is_test=True) for scores in reply.tests.values()
            )
        if isinstance(reply, replies.Sums) and shapes:
            is_right = {name: array.shape for name, array in reply.sums.items()} == shapes
            faults.append(None if is_right else "its answer has the wrong shape")
        return next(filter(None, faults), None)

    def _reject_odd_layouts(self, received: Replies[Any], shapes: Shapes | None) -> None:
        """The server cannot know the right shapes of sums and extras, so the majority decides."""
        sums, extras = {}, {}
        for site, reply in received.good.items():
            if isinstance(reply, replies.Sums) and not shapes:
                sums[site] = checks.layout_of(reply.sums)
            elif isinstance(reply, replies.TrainReply):
                extras[site] = checks.layout_of(reply.extras)
        received.reject_odd(sums, None)
        received.reject_odd(extras, self._usual_extras)
        if kept := extras.keys() & received.good.keys():
            self._usual_extras = extras[min(kept)]
