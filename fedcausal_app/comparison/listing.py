"""A look at a comparison's data before any run: is it there, and is it what it was?"""

from dataclasses import dataclass

from fedcausal_app.common.names import name_key
from fedcausal_app.datasets import has_domains, open_data, read_collection
from fedcausal_app.datasets.benchmarks.cards import MissingDataError, without_downloads
from fedcausal_app.datasets.listing.snapshot import Snapshot
from fedcausal_app.datasets.records import part_of
from fedcausal_app.errors import InputError
from fedcausal_app.settings import Settings


@dataclass(frozen=True)
class _Listed:
    snapshot: Snapshot
    images: dict[str, tuple[int, int]]  # for each domain: to train on or validate, and to test


class DataListing:
    """Reads each dataset's listing once. A dry run notes what is `missing`, and downloads none."""

    def __init__(self, is_dry: bool) -> None:
        self.missing: dict[str, None] = {}  # what to do about each missing set, in order
        self._is_dry = is_dry
        self._found: dict[object, _Listed | None] = {}
        self._sites: dict[object, int] = {}

    def snapshot(self, settings: Settings) -> Snapshot | None:
        """The data as it was first read, which each run is checked against. `None` if missing."""
        listing = self._find(settings)
        return listing.snapshot if listing else None

    def domains(self, settings: Settings) -> list[str]:
        """The domains that `--target each` holds out in turn."""
        listing = self._find(settings)
        if not (listing and has_domains(settings)):
            return []
        names = [name for name, (trainable, _) in listing.images.items() if trainable]
        if len(names) < 2:
            raise InputError(f"{settings.data} has one source domain. Leave out `--target each`.")
        return names

    def images(self, settings: Settings) -> tuple[int, int] | None:
        """About how many images the sources hold, and how many are tested."""
        if not (listing := self._find(settings)):
            return None
        targets = set(map(name_key, settings.target))
        sources = tests = 0
        for name, (trainable, tested) in listing.images.items():
            if name_key(name) in targets:
                tests += trainable
            else:
                sources += min(trainable, settings.images_per_domain or trainable)
            tests += tested
        return sources, tests * (1 if has_domains(settings) else len(settings.test_p))

    def sites(self, settings: Settings) -> int:
        """How many sites train. Raises `InputError` for unknown targets or too many clients."""
        keys = {"data", "domains", "target", "clients", "clients_per_domain", "images_per_domain"}
        key = settings.model_dump_json(include=keys), repr(settings.listing())
        if key not in self._sites:
            self._sites[key] = len(open_data(settings).sources) if self._find(settings) else 0
        return self._sites[key]

    def _find(self, settings: Settings) -> _Listed | None:
        key = settings.data, settings.domains, settings.severity, repr(settings.listing())
        if key not in self._found:
            try:
                with without_downloads(self._is_dry):
                    self._found[key] = _read(settings.model_copy(update={"target": ()}))
            except MissingDataError as error:
                if not self._is_dry:
                    raise
                self._found[key] = None
                self.missing[str(error)] = None
        return self._found[key]


def _read(settings: Settings) -> _Listed:
    wanted = set(map(name_key, settings.domains))
    collection = read_collection(settings)
    images = {}
    for name, records in collection.by_domain().items():
        if not wanted or name_key(name) in wanted:
            tests = sum(part_of(record.part) == "test" for record in records)
            images[name] = len(records) - tests, tests
    return _Listed(Snapshot.of(collection, settings.domains), images)
