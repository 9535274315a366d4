"""The sites of a run, their roles and their classes."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flwr.serverapp import Grid

from fedcausal_app.common.names import counted, name_key, some_of, spellings
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import Scale, Window, describe_differences
from fedcausal_app.datasets.checks.classes import unknown_labels
from fedcausal_app.datasets.records import IGNORE
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.planning.plan import Plan
from fedcausal_app.privacy.policy import LEAST_IMAGES, PrivacyPolicy
from fedcausal_app.protocol.replies import SiteInfo
from fedcausal_app.server.node_registry import NodeRegistry
from fedcausal_app.server.transport import Reminder
from fedcausal_app.settings.layers import NO_POOLING
from fedcausal_app.settings.schema import Settings


@dataclass(frozen=True)
class Origin:
    """What a run began with. One that is resumed must find the same."""

    run_id: str | None = None
    sites: dict[str, SiteInfo] | None = None
    encoder_sha256: str | None = None
    class_counts: list[int] | None = None
    examples: int | None = None  # that train
    reasons: list[str] = field(default_factory=list)  # of its plan
    declined: dict[str, str] = field(default_factory=dict)  # site: why
    given: dict[str, Any] = field(default_factory=dict)  # the settings that it was asked for
    settings: dict[str, Any] = field(default_factory=dict)  # those of its plan
    inherited: list[str] = field(default_factory=list)  # whose data is in `start-from`
    image_tower_only: bool = False  # of its plan
    preprocessing: Preprocessing | None = None  # of its model, if it has one yet
    caveat: str = ""  # for whoever resumes it
    approved: dict[str, Any] = field(default_factory=dict)  # `Plan.asked`, of a run beside it


class Federation:
    """The sites, in order of name, and the class list that they share.

    A run that is resumed has sites in its `origin`, which must not have changed.
    """

    def __init__(self, grid: Grid, plan: Plan, origin: Origin) -> None:
        self.plan, self._registry, known = plan, NodeRegistry(plan, origin.declined), origin.sites
        self.policy = PrivacyPolicy.of(plan.settings)
        self._registry.call(grid, known or ())
        self.is_deployed, self._connected = self._registry.is_deployed, set(self._registry.nodes)
        if known:
            self._check_unchanged(known, origin.caveat)
        self.sites = dict(sorted((known or self._registry.sites).items()))
        self.sources = [name for name, site in self.sites.items() if site.role == "source"]
        self.targets = [name for name, site in self.sites.items() if site.role == "target"]
        # One that declines only now is absent from a run that has begun, and may yet return.
        self.declined = origin.declined if known else dict(self._registry.declined)
        self._registry.declined = dict(self.declined)
        self._check_roles()
        self.task, self.features = self._kind_of_data()
        self.is_multi_label = self.task.startswith("multi-label")
        # Sources alone fix the classes: nothing of a target may shape the model.
        named = spellings(name for site in self.sources for name in self.sites[site].classes)
        self.classes = list(named.values())
        if alone := plan.settings.alone:  # it keeps the classes of all, so that tests compare
            self.sources = [self._find_source(alone)]
        trained = {name: self.sites[name].counts.get("train", {}) for name in self.sources}
        self.examples = {
            name: self.sites[name].examples or sum(counts.values())
            for name, counts in trained.items()
        }
        counts: Counter[str] = Counter()
        for site in self.sources:
            counts.update({name_key(k): n for k, n in trained[site].items()})
        self.class_counts = [counts[key] for key in named]
        if not self.policy.reveals(SiteInfo, "counts"):
            self.examples, self.class_counts = dict.fromkeys(self.sources, 1), [1] * len(named)
        self.total_examples = sum(self.examples.values())
        self._check_classes()
        self._is_new = not known
        if self._is_new:
            self._check_quorum()
            self._check_start()

    def adopt_pooled(self, class_counts: list[int], examples: int) -> None:
        """Take the counts of a secure sum. Each source is then thought to have their mean."""
        self.class_counts, self.total_examples = class_counts, examples
        self.examples = dict.fromkeys(self.sources, max(round(examples / len(self.sources)), 1))
        if self._is_new:
            self._check_class_counts()

    @property
    def origin(self) -> Origin:
        """What to store, so that a resumed run can check that nothing has changed."""
        pin = self.plan.encoder.weights_sha256 if self.plan.encoder else None
        sites = {name: site.without_file_names() for name, site in self.sites.items()}
        return Origin(
            self.plan.run_id,
            sites,
            pin,
            self.class_counts,
            self.total_examples,
            list(self.plan.reasons),
            self.declined,
            image_tower_only=self.plan.image_tower_only,
        )

    @property
    def contributors(self) -> set[str]:
        """Whose data the model holds: deployed sources, or a simulation's source domains."""
        return {name if self.is_deployed else self.sites[name].domain for name in self.sources}

    @property
    def precision(self) -> str:
        """That in which the model is tested, and so predicts. It is `fp32` where sites differ."""
        precisions = {self.sites[name].precision for name in self.targets or self.sources}
        return precisions.pop() if len(precisions) == 1 else "fp32"

    @property
    def scales(self) -> dict[str, Scale]:
        """The scale of each source that has deep images, unless privacy withholds it."""
        scales = {name: self.sites[name].scale for name in self.sources}
        return {name: Scale(*ends) for name, ends in scales.items() if ends and ends[0] < ends[1]}

    @property
    def window(self) -> Window | None:
        """The run's window, or else the one that all sources' profiles set."""
        given = {self.sites[name].window or self.plan.settings.window for name in self.sources}
        return Settings.parse({"window": given.pop()}).fixed_window if len(given) == 1 else None

    def unknown_classes(self, site: str) -> list[str]:
        """A site's classes that no source has."""
        known = set(map(name_key, self.classes))
        return sorted(name for name in self.sites[site].classes if name_key(name) not in known)

    def _kind_of_data(self) -> tuple[str, str]:
        """The sites' task, and the encoder of their feature files, on which all must agree."""
        kinds = {(site.task, site.features): name for name, site in self.sites.items()}
        if len(kinds) > 1:
            each = "; ".join(
                f"{name!r} has {features or task}" for (task, features), name in kinds.items()
            )
            raise InputError(
                f"The sites' data is of different kinds: {each}. Give all the same 'finding', "
                "'layout' or 'columns.case', and features of one encoder."
            )
        return next(iter(kinds))

    def _find_source(self, wanted: str) -> str:
        for name in self.sources:
            if name_key(name) == name_key(wanted):
                return name
        raise unknown("source", wanted, self.sources)

    def _check_unchanged(self, known: Mapping[str, SiteInfo], caveat: str) -> None:
        present = self._registry.sites
        changed = {
            name
            for name in present.keys() & known
            if present[name].fingerprint != known[name].fingerprint
        }
        if not self.is_deployed:  # a deployed site may only be away
            changed |= present.keys() ^ known.keys()
        if changed:
            other_cause = ", or the state folder has" if self.is_deployed else ""
            raise InputError(
                f"The images of {some_of(changed)} have changed since the run began{other_cause}. "
                "Those that validate now may have been trained on. Restore them, or start a new "
                f"run, with 'start-from' if it is to have this one's weights. {caveat}".strip()
            )

    def _check_roles(self) -> None:
        if self.is_deployed and self.plan.settings.method == "pooled":
            raise InputError(NO_POOLING)
        targets = {name_key(name): name for name in self.plan.settings.target}
        refusals = [why for name, why in self.declined.items() if name_key(name) not in targets]
        needed = self.plan.settings.quorum_of(len(self.sources) + len(refusals))
        if refusals and len(self.sources) < needed:
            raise InputError(
                f"The run needs {counted(needed, 'site')} to train, and {len(self.sources)} would. "
                + " ".join(sorted(self.declined.values())[:4])
            )
        for key, name in targets.items():
            if self.is_deployed and key not in map(name_key, [*self.sites, *self.declined]):
                raise unknown("target", name, self.sites)
        if not self.sources:
            raise InputError("No site trains. Name fewer targets, or give a site the role 'train'.")

    def _check_quorum(self) -> None:
        settings = self.plan.settings
        quorum = settings.quorum or 0
        if settings.is_federated and quorum > len(self.sources):
            raise InputError(
                f"'quorum' is {quorum:g}, but the run has {counted(len(self.sources), 'source')}. "
                "Lower it; quorum=1 asks for all of them."
            )

    def _check_start(self) -> None:
        """Refuse what would give a wrong model or a wrong test. A run that has begun goes on."""
        settings = self.plan.settings
        for name in () if self.is_multi_label else self.targets:  # its other findings are unused
            if fault := unknown_labels(repr(name), self.sites[name].classes, self.classes):
                raise self._untrained(self.unknown_classes(name)) if self.is_deployed else fault
        if absent := spellings(settings.classes).keys() - spellings(self.classes).keys():
            raise self._untrained(map(spellings(settings.classes).__getitem__, absent))
        if self.policy.reveals(SiteInfo, "counts"):
            self._check_class_counts()
        scales = self.scales
        for name in self.sources:
            if window := Settings.parse({"window": self.sites[name].window or "auto"}).fixed_window:
                scales[name] = Scale(*window, window[0])
        if settings.window == "auto" and (differences := describe_differences(scales)):
            raise InputError(differences)

    def _check_class_counts(self) -> None:
        least = LEAST_IMAGES if self.is_deployed else 1
        counts = zip(self.classes, self.class_counts, strict=True)
        if (rare := [name for name, n in counts if n < least]) and not self.plan.settings.alone:
            raise self._untrained(rare)

    def _untrained(self, names: Iterable[str]) -> InputError:
        rare, needed = sorted(names), "no training image"
        if self.is_deployed:
            where = "all sources together" if self.policy.is_secure else "each source"
            needed = f"under {LEAST_IMAGES} training images at {where}"
        return InputError(
            f"There are classes with {needed}: {some_of(map(repr, rare))}. Add images, or leave "
            f"each out of 'classes', and where it has images set labels.{rare[0]}={IGNORE}."
        )

    def _check_classes(self) -> None:
        if idle := [name for name, count in self.examples.items() if not count]:
            raise InputError(f"{some_of(idle)} would train, but reported no training image.")
        if len(self.classes) < 2 and self.is_multi_label:
            raise InputError("The sources record only one finding. Name it alone in 'finding'.")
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
            self._connected = self._registry.connected(grid, self.sites)
            if len(wanted & self._connected) >= needed or time.monotonic() > deadline:
                return
            reminder.remind(wanted - self._connected, "to connect")
            time.sleep(0.5)

    def node_of(self, site: str) -> int | None:
        """The id of the node that hosts the site, or `None` if it was not connected just now."""
        return self._registry.nodes[site] if site in self._connected else None
