"""A user's `<domain>/<class>/<image>` folder."""

import unicodedata
from pathlib import Path

import numpy as np

from fedcausal_app.datasets.cache import decode_all
from fedcausal_app.datasets.images import entries, find_images, is_image
from fedcausal_app.datasets.partitions import deal, spread, train_and_validation
from fedcausal_app.datasets.types import SiteData, Split
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.seeds import derive_seed
from fedcausal_app.settings import Settings

ImagesByClass = dict[str, list[Path]]
_NOT_CLASSES = {"images", "train", "training", "val", "valid", "validation", "test", "testing"}


def _composed(name: str) -> str:
    """macOS stores accented letters in two parts, and other systems in one."""
    return unicodedata.normalize("NFC", name)


def list_classes(folder: Path) -> ImagesByClass:
    """The images in a `<class>/<image>` folder."""
    classes: ImagesByClass = {}
    for entry in entries(folder):
        if entry.is_dir() and (images := list(find_images(entry))):
            classes.setdefault(_composed(entry.name), []).extend(images)
    return classes


def list_domains(root: Path) -> dict[str, ImagesByClass]:
    domains = {
        _composed(entry.name): classes
        for entry in entries(root)
        if entry.is_dir() and (classes := list_classes(entry))
    }
    if not domains:
        raise InputError(
            f"{root} has no images laid out as <domain>/<class>/<image>. "
            "Give the folder that holds one folder for each domain."
        )
    for domain, classes in domains.items():
        if all(name.lower() in _NOT_CLASSES for name in classes):
            raise InputError(
                f"{root / domain} holds {', '.join(classes)}, which would be taken for classes. "
                "Put the class folders directly in each domain's folder."
            )
        if len(domains) == 1 and _has_domains_for_classes(root / domain):
            raise InputError(
                f"{root} is one level too high: its {', '.join(classes)} look like domains, not "
                f"classes. Give {root / domain} instead."
            )
    return domains


def _has_domains_for_classes(domain: Path) -> bool:
    """Whether the supposed classes hold no images, only folders whose names they share."""
    contents = [entries(folder) for folder in entries(domain) if folder.is_dir()]
    if len(contents) < 2 or any(is_image(entry) for content in contents for entry in content):
        return False
    names = [{entry.name for entry in content if entry.is_dir()} for content in contents]
    return len(set.intersection(*names)) >= 2


def list_strays(root: Path) -> list[Path]:
    """Images that lie too high up to have a class."""
    folders = [root, *(entry for entry in entries(root) if entry.is_dir())]
    return [entry for folder in folders for entry in entries(folder) if is_image(entry)]


class FolderData:
    """Each target domain is one site. Each other domain is dealt to one or more sites."""

    def __init__(self, root: Path, settings: Settings) -> None:
        self._root, self._settings = root, settings
        self._domains = list_domains(root)
        self._decoded: dict[tuple[str, Preprocessing], SiteData] = {}
        self.targets = sorted(_composed(name) for name in settings.target)
        for target in self.targets:
            if target not in self._domains:
                raise unknown("target", target, self._domains)
        self._seats = self._seat_clients()
        self.sources = list(self._seats)

    def _seat_clients(self) -> dict[str, tuple[str, int, int]]:
        """Each source site's domain, its number there, and the domain's count of sites."""
        domains = [name for name in self._domains if name not in self.targets]
        if not domains:
            raise InputError("Every domain is a target, so none can train. Name fewer targets.")
        clients = self._settings.clients or len(domains)
        if clients < len(domains):
            raise InputError(
                f"{clients} clients cannot hold {len(domains)} source domains. "
                f"Set 'clients' to {len(domains)} or more."
            )
        seats = {}
        for domain, count in zip(domains, spread(clients, len(domains)), strict=True):
            _check_enough(domain, sum(map(len, self._domains[domain].values())), count)
            for seat in range(count):
                # No folder's name has a slash, so these names cannot collide with a domain's.
                seats[f"{domain}/{seat}" if count > 1 else domain] = (domain, seat, count)
        return seats

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        if site in self.targets:
            return self._decode(site, preprocessing)
        domain, seat, count = self._seats[site]
        whole = self._decode(domain, preprocessing)
        images, seed = whole.splits[domain], self._settings.seed
        _check_enough(domain, len(images), count)
        hands = deal(images.labels, count, np.random.default_rng(derive_seed(seed, domain, "deal")))
        splits = train_and_validation(
            images.take(hands[seat]),
            self._settings.validation_share,
            np.random.default_rng(derive_seed(seed, site, "validation")),
        )
        skipped = whole.skipped if seat == 0 else {}  # each file is reported once
        if site == self.sources[0]:
            strays = map(str, list_strays(self._root))
            skipped = skipped | dict.fromkeys(strays, "not in a <domain>/<class> folder")
        return SiteData(whole.classes, splits, skipped, domain)

    def _decode(self, domain: str, preprocessing: Preprocessing) -> SiteData:
        if (domain, preprocessing) not in self._decoded:
            classes = self._domains[domain]
            paths = [path for images in classes.values() for path in images]
            labels = np.repeat(np.arange(len(classes)), [len(one) for one in classes.values()])
            store, unreadable = decode_all(paths, preprocessing)
            rows = np.delete(np.arange(len(paths)), list(unreadable))
            self._decoded[domain, preprocessing] = SiteData(
                tuple(classes),
                {domain: Split(store, rows, labels[rows])},
                {str(paths[row]): reason for row, reason in unreadable.items()},
            )
        return self._decoded[domain, preprocessing]


def _check_enough(domain: str, images: int, clients: int) -> None:
    if images < 2 * clients:
        raise InputError(
            f"Domain {domain!r} has {images} usable image(s) for {clients} client(s), and each "
            "needs one to train on and one to validate. Add images or lower 'clients'."
        )
