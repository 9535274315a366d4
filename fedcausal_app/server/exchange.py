"""Requests to sites, and their replies once checked. A bad or missing one is left out and named."""

from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedcausal_app import wire
from fedcausal_app.arrays import Arrays, join, select
from fedcausal_app.events import tell
from fedcausal_app.methods import registry
from fedcausal_app.methods.rounds import ServerState, Shapes
from fedcausal_app.server import checks
from fedcausal_app.server.federation import Federation
from fedcausal_app.server.history import History
from fedcausal_app.server.node_registry import DEPLOYED_TIMEOUT
from fedcausal_app.server.replies import Replies
from fedcausal_app.server.transport import Transport
from fedcausal_app.wire import Parcel


class Exchange:
    def __init__(self, federation: Federation, timeout: float | None = None) -> None:
        self._federation, self._settings = federation, federation.plan.settings
        timeout = self._settings.round_timeout or timeout
        self._timeout = timeout or (DEPLOYED_TIMEOUT if federation.is_deployed else None)
        self._courier, self._away = Transport(), set[str]()
        self._usual_extras: checks.Layout = frozenset()
        self._faults: dict[str, dict[str, str]] = {"absent": {}, "rejected": {}}

    def take_log(self) -> dict[str, Any]:
        """The traffic and the faults since this was last called."""
        log = {"bytes": self._courier.traffic, **self._faults}
        self._courier, self._faults = Transport(), {"absent": {}, "rejected": {}}
        return log

    def requests(
        self,
        grid: Grid,
        kinds: Mapping[str, str],
        number: int,
        state: ServerState,
        history: History,
        **info: Any,
    ) -> list[Message]:
        """For each site in `kinds`, a message of the kind given there."""
        vital = [site for site, kind in kinds.items() if kind == wire.TRAIN] or list(kinds)
        is_summed = set(kinds.values()) & set(wire.SUMMED)  # a target has only one chance
        needed = self.quorum_of(len(vital)) if is_summed else len(vital)
        self._federation.wait_for_sites(grid, vital, needed)
        info |= self._terms(kinds, number, info)
        infos = {site: {"round": number, **info} for site in kinds}
        for site in (site for site, kind in kinds.items() if kind in (wire.TRAIN, wire.ASK)):
            infos[site] |= {"previous": history.last_trained(site)}
            infos[site] |= {"saved": site in history.with_state}
        arrays = join({"weights": state.weights, "broadcast": state.broadcast})
        return self._federation.messages(kinds, arrays, infos)

    def _terms(
        self, kinds: Mapping[str, str], number: int, info: Mapping[str, Any]
    ) -> dict[str, Any]:
        """What a privacy mode adds to the requests, once the sites have been waited for."""
        return {}

    def send(self, grid: Grid, messages: Iterable[Message]) -> Iterable[Message]:
        """The messages leave when the replies are first read."""
        return self._courier.send(grid, list(messages), self._timeout)

    def quorum_of(self, asked: int) -> int:
        return self._settings.quorum_of(asked)

    def read(
        self,
        messages: Iterable[Message],
        kinds: Mapping[str, str],
        weights: Arrays,
        is_scored: bool = False,
        shapes: Shapes | None = None,
    ) -> Replies:
        """`weights` are those that were sent, and `is_scored` says whether sites validated them."""
        layouts = {}

        def find_fault(site: str, parcel: Parcel) -> str | None:
            faults = [checks.fault_in_values(parcel.arrays)]
            if kinds[site] == wire.TRAIN:
                faults.append(checks.fault_in_layout(select(parcel.arrays, "weights"), weights))
                faults.append(checks.fault_in_metrics(parcel.info.get("train")))
                faults.append(checks.fault_in_metrics({"seconds": parcel.info.get("seconds", 0)}))
                layouts[site] = checks.layout_of(select(parcel.arrays, "extras"))
            if shapes:
                is_right = {name: one.shape for name, one in parcel.arrays.items()} == shapes
                faults.append(None if is_right else "its answer has the wrong shape")
            elif kinds[site] in (wire.ASK, wire.ANALYSE):
                layouts[site] = checks.layout_of(parcel.arrays)
            if kinds[site] == wire.TEST:
                tests = parcel.info.get("tests")
                found = tests.values() if tests and isinstance(tests, dict) else [None]
                faults += (checks.fault_in_scores(one, is_test=True) for one in found)
            if is_scored or kinds[site] == wire.VALIDATE:
                faults.append(checks.fault_in_scores(parcel.info.get("validation")))
            return next(filter(None, faults), None)

        replies = self._federation.read(messages, kinds, find_fault)
        if self._settings.algorithm in registry.METHODS:  # a user's may differ from site to site
            is_round = wire.TRAIN in kinds.values()
            replies.reject_odd(layouts, self._usual_extras if is_round else None)
            for site in replies.parcels.keys() & layouts.keys() if is_round else ():
                self._usual_extras = layouts[site]
        self._note(replies)
        return replies

    def _note(self, replies: Replies) -> None:
        self._faults["absent"] |= replies.absent
        self._faults["rejected"] |= replies.rejected
        lost = replies.absent | replies.rejected
        for site in sorted(lost.keys() - self._away):
            tell("warning", f"Site {site!r} is left out: {lost[site].rstrip('.')}.")
        for site in sorted(self._away & replies.parcels.keys()):
            tell("note", f"Site {site!r} takes part again.")
        self._away = (self._away | lost.keys()) - replies.parcels.keys()
