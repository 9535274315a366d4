"""Divide each source domain among its clients, and split each client's images.

It assigns units, not single images. A unit is all copies of a picture together with all images of
their group, such as a patient. It goes to one client of a domain, and to the same side of the split
(train, validation or test) in every domain that has it.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from fedcausal_app.common.names import counted
from fedcausal_app.common.seeds import derive_rng
from fedcausal_app.datasets.cache.images import DecodedDomain
from fedcausal_app.datasets.checks.duplicates import number_copies, number_units
from fedcausal_app.datasets.records import part_of
from fedcausal_app.datasets.splits import partitions
from fedcausal_app.datasets.splits.partitions import first_occurrences
from fedcausal_app.datasets.types import Indices
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

_FREE, _TRAIN, _VALIDATION, _TEST = range(4)  # the side that a unit is on


class Partitioner:
    """Partitions decoded source domains among the sites that `sites_of` names for each.

    `sites` then holds each site's `train` and `validation` images, and `tests` each domain's test
    images, both as positions in their `DecodedDomain`. `copies` is `number_copies`, if known.
    """

    def __init__(
        self,
        domains: Mapping[str, DecodedDomain],
        sites_of: Mapping[str, list[str]],
        settings: DataSettings,
        copies: Mapping[str, Indices] | None = None,
    ) -> None:
        self.domains, self._settings = domains, settings
        self._rng = partial(derive_rng, settings.seed)
        self.copies = copies or number_copies(domains, settings)
        self._units = number_units(domains, self.copies, settings)
        most = max((units.max(initial=0) for units in self._units.values()), default=0)
        self._side = np.full(1 + most, _FREE)
        self._parts = {
            domain: np.array([part_of(record.part) or "" for record in decoded.records])
            for domain, decoded in domains.items()
        }
        self.sites: dict[str, dict[str, Indices]] = {}
        self.tests: dict[str, Indices] = {}

        self._pools = {domain: self._pool(domain) for domain in domains}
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
        for domain, sites in sites_of.items():
            self._assign(domain, sites)

    def _pool(self, domain: str) -> Indices:
        """The images outside the user's own test part, less the repeats if they are dropped."""
        pool = np.flatnonzero(self._parts[domain] != "test")
        if self._settings.duplicates == "drop":
            return pool[first_occurrences(self.copies[domain][pool])]
        return pool

    def _assign(self, domain: str, sites: list[str]) -> None:
        """Give each of a domain's sites its training and validation images."""
        pool, units = self._pools[domain], self._units[domain]
        if "validation" in self._parts[domain]:
            sides = [pool[self._side[units[pool]] == side] for side in (_TRAIN, _VALIDATION)]
            train, validation = (self._divide(domain, side, len(sites), 1) for side in sides)
            shards = [np.sort(np.concatenate(pair)) for pair in zip(train, validation, strict=True)]
        else:
            shards = self._divide(domain, pool, len(sites), 2)
        share = self._settings.validation_share
        if "test" not in self._parts[domain]:
            share /= 1 - self._settings.test_share  # so that 0.2 and 0.2 give 60, 20 and 20%
        for site, shard in zip(sites, shards, strict=True):
            self._hold_out(domain, shard, _VALIDATION, share, self._rng(site, "validation"))
            validates = self._side[units[shard]] == _VALIDATION
            self._side[units[shard[~validates]]] = _TRAIN
            if validates.all() or not validates.any():
                raise InputError(
                    f"Site {site!r} cannot be split: its images are copies of, or share groups "
                    "with, images on one side of another site's split. Lower 'clients', or "
                    "remove the copies. near-duplicates=false counts only exact ones."
                )
            self.sites[site] = {"train": shard[~validates], "validation": shard[validates]}

    def _hold_out(
        self, domain: str, positions: Indices, side: int, share: float, rng: np.random.Generator
    ) -> None:
        """Put free units on `side`, until it has its share of those at `positions`."""
        firsts = positions[first_occurrences(self._units[domain][positions])]
        sides = self._side[self._units[domain][firsts]]
        free = firsts[sides == _FREE]
        wanted = partitions.share_of(len(firsts), share) - int(np.sum(sides == side))
        labels = self.domains[domain].images.strata[free]
        picked = partitions.stratified_sample(labels, min(max(wanted, 0), len(free)), rng)
        self._side[self._units[domain][free[picked]]] = side

    def _divide(self, domain: str, positions: Indices, count: int, least: int) -> list[Indices]:
        """Divide `positions` among `count` clients, each of which gets at least `least` units."""
        settings = self._settings
        units = self._units[domain][positions]
        firsts = first_occurrences(units)  # one image stands for each unit
        check_enough(domain, len(firsts), count, least)
        labels = self.domains[domain].images.strata[positions[firsts]]
        classes = len(self.domains[domain].classes)
        classes += self.domains[domain].images.is_multi_label  # one more stratum, of no finding
        rng = self._rng(domain, "deal")  # anew, so a user's validation part gets the same skew
        if settings.dirichlet:
            shares = rng.dirichlet([settings.dirichlet] * count, classes)
            shards = partitions.partition_by_shares(labels, shares, least, rng)
        elif size := settings.classes_per_client:
            if size * count < classes:
                raise InputError(
                    f"{counted(count, 'client')} with {counted(size, 'class', 'classes')} each "
                    f"cannot hold the {classes} classes of {domain!r}. Raise 'clients' or "
                    "'classes-per-client'."
                )
            subsets = partitions.draw_subsets(range(classes), min(size, classes), count, rng)
            shards = partitions.partition_by_subset(labels, subsets, rng)
            if min(map(len, shards)) < least:
                raise InputError(
                    f"Some classes of {domain!r} have too few images for the clients that share "
                    "them. Lower 'clients', or raise 'classes-per-client'."
                )
        else:
            shards = partitions.partition_evenly(labels, count, rng)
        owner = np.empty(len(self._side), np.int64)
        for index, shard in enumerate(shards):
            owner[units[firsts[shard]]] = index
        return [positions[shard] for shard in partitions.by_owner(owner[units], count)]


def check_enough(domain: str, images: int, clients: int, least: int = 2) -> None:
    """Raise `InputError` unless the domain has `least` images for each client."""
    if images < least * clients:
        where = " on one side of its own split" if least == 1 else ""
        raise InputError(
            f"Domain {domain!r} has {counted(images, 'usable image')}{where} for "
            f"{counted(clients, 'client')}, and each needs one to train on and one to validate. "
            "A group, or copies of a picture, count as one. Add images or lower 'clients'."
        )
