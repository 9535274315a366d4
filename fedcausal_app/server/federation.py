"""The sites of a run, and messages addressed to sites instead of nodes."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedcausal_app import wire
from fedcausal_app.arrays import Arrays
from fedcausal_app.compatibility import FIRST
from fedcausal_app.errors import InputError, one_line, unknown
from fedcausal_app.names import name_key, some_of, spellings
from fedcausal_app.plan import Plan
from fedcausal_app.server.node_registry import NodeRegistry, SiteInfo
from fedcausal_app.server.replies import FindFault, Replies
from fedcausal_app.server.reply_store import ReplyStore
from fedcausal_app.server.transport import Reminder
from fedcausal_app.settings.layers import NO_POOLING
from fedcausal_app.settings.schema import REFERENCE_METHODS
from fedcausal_app.wire import FlatArrays, Parcel

_GONE = {ErrorCode.NODE_UNAVAILABLE: "its connection was lost"}
_GONE |= dict.fromkeys(
    (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE), "no reply came in time"
)


@dataclass(frozen=True)
class Origin:
    """What a run began with. One that is resumed must find the same."""

    run_id: str | None = None
    sites: dict[str, SiteInfo] | None = None
    encoder_sha256: str | None = None
    class_counts: list[int] | None = None


class Federation:
    """The sites, in order of name, and the class list that they share.

    A run that is resumed has `known` sites, which must not have changed.
    """

    def __init__(self, grid: Grid, plan: Plan, known: Mapping[str, SiteInfo] | None = None) -> None:
        self.plan, self._roster = plan, NodeRegistry(plan)
        self._roster.call(grid, known or ())
        self.is_deployed, self._connected = self._roster.is_deployed, set(self._roster.nodes)
        if known:
            self._check_unchanged(known)
        self.sites = dict(sorted((known or self._roster.sites).items()))
        self.sources = [name for name, site in self.sites.items() if site.role == "source"]
        self.targets = [name for name, site in self.sites.items() if site.role == "target"]
        self._check_roles()
        # Sources alone fix the classes: nothing of a target may shape the model.
        named = spellings(name for site in self.sources for name in self.sites[site].classes)
        self.classes = list(named.values())
        if alone := plan.settings.alone:  # it keeps the classes of all, so that tests compare
            self.sources = [self._find_source(alone)]
        trained = {name: self.sites[name].counts.get("train", {}) for name in self.sources}
        self.examples = {name: sum(counts.values()) for name, counts in trained.items()}
        counts: Counter[str] = Counter()
        for site in self.sources:
            counts.update({name_key(k): n for k, n in trained[site].items()})
        self.class_counts = [counts[key] for key in named]
        if plan.settings.is_private:  # no source has told its counts
            self.examples, self.class_counts = dict.fromkeys(self.sources, 1), [1] * len(named)
        self._check_classes()
        self._check_quorum()

    def adopt_pooled(self, class_counts: list[int]) -> None:
        """Take the counts of a secure sum. Each source is then thought to have their mean."""
        self.class_counts, mean = class_counts, round(sum(class_counts) / len(self.sources))
        self.examples = dict.fromkeys(self.sources, max(mean, 1))

    @property
    def origin(self) -> Origin:
        pin = self.plan.encoder.weights_sha256 if self.plan.encoder else None
        return Origin(self.plan.run_id, self.sites, pin, self.class_counts)

    def unknown_classes(self, site: str) -> list[str]:
        """A site's classes that no source has."""
        known = set(map(name_key, self.classes))
        return sorted(name for name in self.sites[site].classes if name_key(name) not in known)

    def _find_source(self, wanted: str) -> str:
        for name in self.sources:
            if name_key(name) == name_key(wanted):
                return name
        raise unknown("source", wanted, self.sources)

    def _check_unchanged(self, known: Mapping[str, SiteInfo]) -> None:
        found = self._roster.sites
        changed = {
            name
            for name in found.keys() & known
            if found[name].fingerprint != known[name].fingerprint
        }
        if changed := changed | (set() if self.is_deployed else found.keys() ^ known.keys()):
            raise InputError(
                f"The images of {some_of(changed)} have changed since the run began"
                + ", or the state folder has" * self.is_deployed
                + ". Restore them, or start a new run."
            )

    def _check_roles(self) -> None:
        if self.is_deployed and self.plan.settings.method == "pooled":
            raise InputError(NO_POOLING)
        for name in self.plan.settings.target if self.is_deployed else ():
            if name_key(name) not in map(name_key, self.sites):
                raise unknown("target", name, self.sites)
        if not self.sources:
            raise InputError("No site trains. Name fewer targets, or give a site the role 'train'.")

    def _check_quorum(self) -> None:
        settings = self.plan.settings
        is_whole = not settings.alone and settings.method not in REFERENCE_METHODS
        # Release 0.1 took too large a quorum for all sites, and its runs go on so.
        if is_whole and settings.quorum > len(self.sources) and settings.compatibility != FIRST:
            raise InputError(
                f"'quorum' is {settings.quorum:g}, but only {len(self.sources)} site(s) train. "
                "Lower it; quorum=1 asks for all of them."
            )

    def _check_classes(self) -> None:
        if idle := [name for name, count in self.examples.items() if not count]:
            raise InputError(f"{some_of(idle)} would train, but reported no training image.")
        if len(self.classes) < 2:
            raise InputError(
                f"The source domains have only the class {', '.join(self.classes)!r}. "
                "Lay out two or more, as <domain>/<class>/<image>."
            )
        for name in self.targets:
            if len(self.unknown_classes(name)) == len(self.sites[name].classes):
                raise InputError(
                    f"Target {name!r} has no readable image of a class that the sources have "
                    f"({', '.join(self.classes[:10])}). Give its class folders those names."
                )

    def wait_for_sites(self, grid: Grid, sites: Iterable[str], needed: int) -> None:
        """See who is connected, and wait for a while if fewer than `needed` of `sites` are."""
        wanted, reminder = set(sites), Reminder(0)
        deadline = time.monotonic() + self.plan.settings.connect_timeout
        while True:
            self._connected = self._roster.connected(grid, self.sites)
            if len(wanted & self._connected) >= needed or time.monotonic() > deadline:
                return
            reminder.remind(wanted - self._connected, "to connect")
            time.sleep(0.5)

    def away(self, sites: Iterable[str]) -> set[str]:
        return set(sites) - self._connected

    def messages(
        self, kinds: Mapping[str, str], arrays: Arrays, infos: Mapping[str, Mapping[str, Any]]
    ) -> list[Message]:
        """For each connected site in `kinds`, a message of the kind given there."""
        flat = FlatArrays.of(arrays)
        common = {"plan": self.plan.to_json(), "classes": self.classes}

        def message(site: str, kind: str) -> Message:
            info = {**common, "site": site, "fingerprint": self.sites[site].fingerprint}
            content = wire.pack(info | dict(infos[site]), flat)
            return Message(content, self._roster.nodes[site], kind, group_id=site)

        return [message(site, kind) for site, kind in kinds.items() if site in self._connected]

    def read(
        self, messages: Iterable[Message], expected: Iterable[str], find_fault: FindFault
    ) -> Replies:
        """Open and check each reply as it comes. The result is in the order of `expected`."""
        replies, spill, sites = Replies(), ReplyStore(), list(expected)
        waiting = {(self._roster.nodes[site], site) for site in sites if site in self._connected}
        for reply in messages:
            site = reply.metadata.group_id
            if (sender := (reply.metadata.src_node_id, site)) not in waiting:
                continue
            waiting.remove(sender)
            if reply.has_error():
                self._note_error(site, reply, replies)
                continue
            try:
                parcel = Parcel.unpack(reply.content)
                fault = find_fault(site, parcel)
            except Exception as error:  # a site can send anything
                fault = f"its reply cannot be read ({one_line(error)})"
            if fault:
                replies.rejected[site] = fault[:300]
            else:
                replies.parcels[site] = Parcel(parcel.info, spill.keep(parcel.arrays))
        replies.absent |= {site: "no reply came in time" for _, site in waiting}
        replies.absent |= {
            site: "it is not connected" for site in sites if site not in self._connected
        }
        return replies.in_order(sites)

    def _note_error(self, site: str, reply: Message, replies: Replies) -> None:
        code = reply.error.code
        # A simulation's own faults must not pass for a site's, or it would not repeat.
        if not self.is_deployed and code != wire.SITE_FAILED and code not in _GONE:
            raise wire.unpack_error(reply.error, f"Site {site!r}")
        summary, _, replies.details[site] = (reply.error.reason or "it failed").partition("\n")
        replies.absent[site] = _GONE.get(code, summary[:300])
