"""One deployed site's own images, split just as a simulation would split that domain."""

from dataclasses import replace
from pathlib import Path

from fedcausal_app.common.names import name_key
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import Scale
from fedcausal_app.datasets.domains import DomainData
from fedcausal_app.datasets.images import Reader
from fedcausal_app.datasets.own_data import read_own
from fedcausal_app.datasets.records import Collection
from fedcausal_app.datasets.types import SiteData
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

# The settings that divide a shared folder among simulated sites.
SIMULATION_ONLY = ("domains", "clients", "clients_per_domain", "dirichlet", "classes_per_client")


def read_site(name: str, path: Path, settings: DataSettings) -> Collection:
    """List a deployed site's folder or label file, as one domain called `name`."""
    if not path.exists():
        raise InputError(f"There is no folder or file {path}. Correct 'data' in the profile.")
    found = read_own(path, settings, has_domains=False)
    return replace(found, records=[record._replace(domain=name) for record in found.records])


class OneSite:
    """A deployed site's own images as `FederatedData`.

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
        own = {key: DataSettings.model_fields[key].default for key in SIMULATION_ONLY}
        settings = settings.model_copy(update=own | {"target": (name,) if is_target else ()})
        collection = read_site(name, path, settings)
        self.labels = {record.label for record in collection.records}
        reader = replace(Reader.of(settings), known=scales if is_target else ())
        self._data = DomainData(collection, settings, is_whole=False, reader=reader)
        self.sources, self.targets = self._data.sources, self._data.targets
        self.tested = self.targets[0] if self.targets else name  # what scores a model best here
        self._domain = domain

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        """The site's images, under the domain name that its profile gives, if any."""
        data = self._data.load(site, preprocessing)
        return replace(data, domain=self._domain or data.domain)
