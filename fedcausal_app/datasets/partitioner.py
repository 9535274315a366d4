"""Deal source domains to clients, and split each client's images.

It deals units, not images: duplicates and the images of one group stay together, and take the same
side of a split in every domain where they stand.
"""

from collections.abc import Mapping

import numpy as np

from fedcausal_app.datasets import partitions
from fedcausal_app.datasets.decoded import DecodedDomain, firsts, tie
from fedcausal_app.datasets.records import part_of
from fedcausal_app.datasets.types import Indices
from fedcausal_app.errors import InputError
from fedcausal_app.seeds import derive_rng
from fedcausal_app.settings import Settings

_FREE, _TRAIN, _VALIDATION, _TEST = range(4)


class Partitioner:
    """`seats` has each source domain's sites. Results are positions on the domain's shelf."""

    def __init__(
        self,
        shelves: Mapping[str, DecodedDomain],
        seats: Mapping[str, list[str]],
        settings: Settings,
    ) -> None:
        self._shelves, self._settings = shelves, settings
        self._units = dict(
            zip(shelves, tie(list(shelves.values())) if shelves else [], strict=True)
        )
        self._side = np.full(1 + max((u.max() for u in self._units.values()), default=0), _FREE)
        self._parts = {
            domain: np.array([part_of(record.part) or "" for record in shelf.records])
            for domain, shelf in shelves.items()
        }
        self.sites: dict[str, dict[str, Indices]] = {}
        self.tests: dict[str, Indices] = {}

        self._pools = {domain: self._pool(domain) for domain in shelves}
        for domain, pool in self._pools.items():
            if settings.test_share and "test" not in self._parts[domain]:
                self._hold_out(domain, pool, _TEST, settings.test_share, self._rng(domain, "test"))
        for domain, pool in self._pools.items():
            is_test = self._side[self._units[domain][pool]] == _TEST
            given = np.flatnonzero(self._parts[domain] == "test")
            self.tests[domain] = np.concatenate([given, pool[is_test]])
            self._pools[domain] = pool[~is_test]
        # Where the user's own split has a unit on both sides, it trains.
        for part, side in (("validation", _VALIDATION), ("train", _TRAIN)):
            for domain, parts in self._parts.items():
                if "validation" in parts:
                    is_given = np.isin(parts, [part, ""] if side == _TRAIN else [part])
                    self._side[self._units[domain][is_given]] = side
        for domain, sites in seats.items():
            self._seat(domain, sites)

    def _rng(self, *purpose: str) -> np.random.Generator:
        return derive_rng(self._settings.seed, *purpose)

    def _pool(self, domain: str) -> Indices:
        pool = np.flatnonzero(self._parts[domain] != "test")
        if self._settings.duplicates == "drop":
            return pool[firsts(self._shelves[domain].pictures[pool])]
        return pool

    def _seat(self, domain: str, sites: list[str]) -> None:
        pool, units, settings = self._pools[domain], self._units[domain], self._settings
        if "validation" in self._parts[domain]:
            sides = [pool[self._side[units[pool]] == side] for side in (_TRAIN, _VALIDATION)]
            dealt = zip(*(self._deal(domain, side, len(sites), 1) for side in sides), strict=True)
            hands = [np.sort(np.concatenate(pair)) for pair in dealt]
        else:
            hands = self._deal(domain, pool, len(sites), 2)
        # Shares are of all of a site's images, so that 0.2 and 0.2 give 60, 20 and 20%.
        drew_test = "test" not in self._parts[domain]
        share = settings.validation_share / (1 - settings.test_share * drew_test)
        for site, hand in zip(sites, hands, strict=True):
            self._hold_out(domain, hand, _VALIDATION, share, self._rng(site, "validation"))
            validates = self._side[units[hand]] == _VALIDATION
            self._side[units[hand[~validates]]] = _TRAIN
            if validates.all() or not validates.any():
                raise InputError(
                    f"Site {site!r} cannot be split: its images are copies of, or share groups "
                    "with, images on one side of another site's split. Lower 'clients', or "
                    "remove the copies."
                )
            self.sites[site] = {"train": hand[~validates], "validation": hand[validates]}

    def _hold_out(
        self, domain: str, positions: Indices, side: int, share: float, rng: np.random.Generator
    ) -> None:
        """Put free units on `side`, until it has its share of those at `positions`."""
        heads = positions[firsts(self._units[domain][positions])]
        sides = self._side[self._units[domain][heads]]
        free = heads[sides == _FREE]
        wanted = partitions.share_of(len(heads), share) - int(np.sum(sides == side))
        labels = self._shelves[domain].images.labels[free]
        picked = partitions.pick(labels, min(max(wanted, 0), len(free)), rng)
        self._side[self._units[domain][free[picked]]] = side

    def _deal(self, domain: str, positions: Indices, count: int, least: int) -> list[Indices]:
        units, shelf, settings = (
            self._units[domain][positions],
            self._shelves[domain],
            self._settings,
        )
        heads = firsts(units)
        check_enough(domain, len(heads), count, least)
        labels, classes = shelf.images.labels[positions[heads]], len(shelf.classes)
        rng = self._rng(domain, "deal")  # anew, so that a given validation part is skewed alike
        if settings.dirichlet:
            shares = rng.dirichlet([settings.dirichlet] * count, classes)
            hands = partitions.deal_by_shares(labels, shares, least, rng)
        elif size := settings.classes_per_client:
            if size * count < classes:
                raise InputError(
                    f"{count} client(s) with {size} class(es) each cannot hold the {classes} "
                    f"classes of {domain!r}. Raise 'clients' or 'classes-per-client'."
                )
            subsets = partitions.draw_subsets(range(classes), min(size, classes), count, rng)
            hands = partitions.deal_by_subset(labels, subsets, rng)
            if min(map(len, hands)) < least:
                raise InputError(
                    f"Some classes of {domain!r} have too few images for the clients that share "
                    "them. Lower 'clients', or raise 'classes-per-client'."
                )
        else:
            hands = partitions.deal(labels, count, rng)
        owner = np.empty(len(self._side), np.int64)
        for index, hand in enumerate(hands):
            owner[units[heads[hand]]] = index
        return [positions[hand] for hand in partitions.by_owner(owner[units], count)]


def check_enough(domain: str, images: int, clients: int, least: int = 2) -> None:
    if images < least * clients:
        where = " on one side of its own split" if least == 1 else ""
        raise InputError(
            f"Domain {domain!r} has {images} usable image(s) or group(s){where} for {clients} "
            "client(s), and each needs one to train on and one to validate. Add images or lower "
            "'clients'."
        )
