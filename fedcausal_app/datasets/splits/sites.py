"""Two other ways to arrange sites: one deployed site on its own, and all sources pooled."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcausal_app.common.names import name_key, spellings
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import Scale
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.datasets.images.stacks import common_case_depth
from fedcausal_app.datasets.listing.user_data import read_user_data
from fedcausal_app.datasets.records import Collection
from fedcausal_app.datasets.splits.domains import DomainData
from fedcausal_app.datasets.types import FederatedData, JoinedStore, SiteData, concatenated
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

POOLED = "pooled"
# The settings that divide a shared folder among simulated sites.
SIMULATION_ONLY = ("domains", "clients", "clients_per_domain", "dirichlet", "classes_per_client")


def read_site(name: str, path: Path, settings: DataSettings) -> Collection:
    """List a deployed site's folder or label file, as one domain called `name`."""
    if not path.exists():
        raise InputError(f"There is no folder or file {path}. Correct 'data' in the profile.")
    listed = read_user_data(path, settings, has_domains=False)
    return replace(listed, records=[record._replace(domain=name) for record in listed.records])


class OneSite:
    """A deployed site's own images as `FederatedData`, split as a simulation would split them.

    A run can hold out a site that `trains` as a target, but cannot make any other site train.
    """

    def __init__(
        self,
        name: str,
        path: Path,
        trains: bool,
        domain: str | None,
        settings: DataSettings,
        scales: tuple[Scale, ...] = (),
    ) -> None:
        """`scales` are those of the run's sources, on which a target reads its deep images."""
        is_target = not trains or name_key(name) in map(name_key, settings.target)
        defaults = {key: DataSettings.model_fields[key].default for key in SIMULATION_ONLY}
        settings = settings.model_copy(update=defaults | {"target": (name,) if is_target else ()})
        collection = read_site(name, path, settings)
        self.labels = {name for record in collection.records for name in record.classes}
        reader = replace(Reader.of(settings), known=scales if is_target else ())
        self._data = DomainData(collection, settings, is_whole=False, reader=reader)
        self.sources, self.targets = self._data.sources, self._data.targets
        self.tested = self.targets[0] if self.targets else name  # what scores a model best here
        self._domain = domain

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        """The site's images, under the domain name that its profile gives, if any."""
        data = self._data.load(site, preprocessing)
        return replace(data, domain=self._domain or data.domain)


class PooledData:
    """`FederatedData` with one source, which joins the splits of all the sources in `members`."""

    def __init__(self, data: FederatedData) -> None:
        if POOLED in data.targets:
            raise InputError(f"A target is called {POOLED!r}, like the pooled site. Rename it.")
        self._data = data
        self.members = data.sources
        self.sources, self.targets = [POOLED], data.targets

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        """A target's own images, or for the pooled site those of all sources."""
        members = [self._data.load(name, preprocessing) for name in self.members]
        if site != POOLED:
            target = self._data.load(site, preprocessing)
            is_known = target.domain and target.domain in {member.domain for member in members}
            return replace(target, domain=POOLED) if is_known else target

        classes = tuple(spellings(name for member in members for name in member.classes).values())
        parts = [
            member.splits[name].relabel(member.classes, classes)
            for name in ("train", "validation")
            for member in members
        ]
        owners = np.repeat(range(len(parts)), list(map(len, parts)))
        rows = np.concatenate([part.rows for part in parts])
        store = JoinedStore([part.store for part in parts], owners, rows)
        whole = concatenated(parts, store, np.arange(len(rows)))
        train, validation = np.split(whole.rows, [sum(map(len, parts[: len(members)]))])
        return SiteData(
            classes,
            {"train": whole.take(train), "validation": whole.take(validation)},
            {path: why for member in members for path, why in member.skipped.items()},
            POOLED,
            [warning for member in members for warning in member.warnings],
            [note for member in members for note in member.notes],
            next((member.scale for member in members if member.scale), None),
            tuple(seen for member in members for seen in member.seen),
            tuple(fault for member in members for fault in member.faults),
            members[0].features,
            common_case_depth(member.case_depth for member in members),
        )
