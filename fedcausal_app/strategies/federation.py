"""The roll call, and messages addressed to sites instead of nodes."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedcausal_app import wire
from fedcausal_app.arrays import Arrays
from fedcausal_app.errors import InputError, RunError, one_line
from fedcausal_app.names import name_key, spellings
from fedcausal_app.plan import Plan
from fedcausal_app.wire import FlatArrays, Parcel

NODE_WAIT_SECONDS = 120


@dataclass(frozen=True)
class SiteInfo:
    """What a site tells the server at the roll call."""

    name: str
    role: str  # "source" or "target"
    domain: str
    counts: dict[str, dict[str, int]]  # split: class: images
    skipped: dict[str, str]
    warnings: list[str]
    device: str
    precision: str
    threads: int

    @property
    def classes(self) -> set[str]:
        return {name for counts in self.counts.values() for name in counts}


class Federation:
    """The sites of one run, in order of name, and the class list that they share."""

    def __init__(self, grid: Grid, plan: Plan) -> None:
        self.plan = plan
        hosted = sorted(_roll_call(grid, plan), key=lambda pair: pair[1].name)
        self.sites = {site.name: site for _, site in hosted}
        self._nodes = {site.name: node for node, site in hosted}
        self.sources = [name for name, site in self.sites.items() if site.role == "source"]
        self.targets = [name for name, site in self.sites.items() if site.role == "target"]
        self.examples = {
            name: sum(self.sites[name].counts["train"].values()) for name in self.sources
        }
        # Sources alone fix the classes: nothing of a target may shape the model.
        named = spellings(name for site in self.sources for name in self.sites[site].classes)
        self.classes = list(named.values())
        counts: Counter[str] = Counter()
        for site in self.sources:
            counts.update({name_key(k): n for k, n in self.sites[site].counts["train"].items()})
        self.class_counts = [counts[key] for key in named]
        self._check_classes()

    def unknown_classes(self, site: str) -> list[str]:
        """A site's classes that no source has."""
        known = set(map(name_key, self.classes))
        return sorted(name for name in self.sites[site].classes if name_key(name) not in known)

    def _check_classes(self) -> None:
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

    def messages(
        self, kinds: Mapping[str, str], number: int, arrays: Arrays, **info: Any
    ) -> list[Message]:
        """For each site in `kinds`, a message of the kind given there."""
        flat = FlatArrays.of(arrays)
        common = {"plan": self.plan.to_json(), "classes": self.classes, "round": number, **info}
        return [
            Message(
                wire.pack({**common, "site": site}, flat), self._nodes[site], kind, group_id=site
            )
            for site, kind in kinds.items()
        ]

    def read(self, replies: Iterable[Message], expected: Iterable[str]) -> dict[str, Parcel]:
        """The expected sites' replies, in that order. Raises the first site's error, if any."""
        by_sender = {(r.metadata.src_node_id, r.metadata.group_id): r for r in replies}
        return {
            site: _open(by_sender.get((self._nodes[site], site)), f"Site {site!r}")
            for site in expected
        }


def _open(reply: Message | None, sender: str) -> Parcel:
    if reply is None:
        raise RunError(f"{sender} did not reply in time.")
    if reply.has_error():
        raise wire.unpack_error(reply.error, sender)
    try:
        return Parcel.unpack(reply.content)
    except (KeyError, TypeError, ValueError) as error:
        raise RunError(f"{sender} sent a reply that cannot be read ({one_line(error)}).") from error


def _roll_call(grid: Grid, plan: Plan) -> list[tuple[int, SiteInfo]]:
    """Ask nodes as they appear, until as many have answered as they say there are."""
    hosted: list[tuple[int, SiteInfo]] = []
    asked: set[int] = set()
    expected, deadline = 1, time.monotonic() + NODE_WAIT_SECONDS
    while len(asked) < expected:
        if nodes := set(grid.get_node_ids()) - asked:
            request = Parcel({"plan": plan.to_json()})
            messages = [Message(request.pack(), node, wire.ROLL_CALL) for node in nodes]
            for reply in grid.send_and_receive(messages):
                info = _open(reply, "The roll call").info
                hosted += [(reply.metadata.src_node_id, SiteInfo(**site)) for site in info["sites"]]
                expected = info["partitions"]
            asked |= nodes
            deadline = time.monotonic() + NODE_WAIT_SECONDS
        elif time.monotonic() > deadline:
            raise RunError(f"Only {len(asked)} of {expected} nodes connected. Start the others.")
        else:
            time.sleep(0.1)
    return hosted
