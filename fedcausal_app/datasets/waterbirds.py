"""Waterbirds by FedUni's protocol: the background is a shortcut, and sites hold different species.

With probability p a waterbird is on water and a landbird on land.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.seeds import derive_rng
from fedcausal_app.datasets import partitions
from fedcausal_app.datasets.cards import obtain
from fedcausal_app.datasets.decoded import (
    DecodedDomain,
    check_readable,
    decode_domain,
    first_occurrences,
)
from fedcausal_app.datasets.formats import reading
from fedcausal_app.datasets.images import Reader
from fedcausal_app.datasets.labels.tables import read_table
from fedcausal_app.datasets.layouts import Spec
from fedcausal_app.datasets.records import Collage, Collection, Record, Source
from fedcausal_app.datasets.spurious import draw_source_p, name_of_test, refuse_domain_settings
from fedcausal_app.datasets.types import Indices, SiteData
from fedcausal_app.datasets.walk import find_images
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

CLASSES = ("landbird", "waterbird")


class Bird(NamedTuple):
    """One image of a bird on a background."""

    image: Source
    photo: str  # `species/file`: the same for one bird on either background
    label: int
    place: int  # 0 on land, 1 on water
    is_test: bool


def read_birds(card: Spec) -> list[Bird]:
    """List the official Waterbirds, or compose them from CUB and Places, as the card says."""
    folders = [obtain(dataset)[1] for dataset in card["sets"]]
    return _official(*folders) if len(folders) == 1 else _rebuilt(card["protocol"], *folders)


def _official(folder: Path) -> list[Bird]:
    with reading(folder / "metadata.csv"):
        table = read_table(folder / "metadata.csv", lambda names: 2 * ("img_filename" in names))
        columns = map(table.column, ("img_filename", "y", "place", "split"))
        return [
            Bird(folder / name, name, int(species), int(place), split == "2")
            for name, species, place, split in zip(*columns, strict=True)
            if name
        ]


def _rebuilt(protocol: Spec, cub: Path, masks: Path, places: Path) -> list[Bird]:
    """Every bird on both backgrounds, so that any p can use them all."""
    with reading(cub):
        names, trains = (
            dict(line.split() for line in (cub / file).read_text().splitlines() if line.strip())
            for file in ("images.txt", "train_test_split.txt")
        )
    backgrounds: dict[tuple[int, bool], Iterator[Path]] = {}
    for place, kinds in enumerate(protocol["places"]):
        found = [path for kind in kinds for path in find_images(places / kind)]
        if len(found) < 2:
            raise InputError(f"{places} has too few images in {', '.join(kinds)}. Add them.")
        shuffled = [found[index] for index in np.random.RandomState(0).permutation(len(found))]
        # No background serves both training and the test.
        backgrounds[place, False] = cycle(shuffled[0::2])
        backgrounds[place, True] = cycle(shuffled[1::2])
    birds = []
    for number, name in names.items():
        # By substring, as in the official set, where "tern" also catches Eastern Towhee.
        label = any(word in name.partition("/")[0].lower() for word in protocol["waterbirds"])
        is_test = trains[number] == "0"
        mask = (masks / name).with_suffix(".png")
        for place in (0, 1):
            collage = Collage(cub / "images" / name, mask, next(backgrounds[place, is_test]))
            birds.append(Bird(collage, name, int(label), place, is_test))
    return birds


def as_collection(birds: list[Bird]) -> Collection:
    """The birds as records, with their background as the domain."""
    records = []
    for bird in birds:
        part = "test" if bird.is_test else "train"
        records.append(Record(bird.image, CLASSES[bird.label], ("land", "water")[bird.place], part))
    return Collection(records)


class WaterbirdsData:
    """Waterbirds as `FederatedData`. Sources differ in species, and the target tests each p."""

    def __init__(self, card: Spec, settings: DataSettings) -> None:
        refuse_domain_settings(settings)
        self._settings = settings
        self._birds = read_birds(card)
        self._rng = partial(derive_rng, settings.seed)
        self._decoded: dict[bool, DecodedDomain] = {}  # by whether it is the test part
        self._photo = np.unique([bird.photo for bird in self._birds], return_inverse=True)[1]
        species = [bird.photo.partition("/")[0] for bird in self._birds]
        self._species = np.unique(species, return_inverse=True)[1]
        self._label = np.array([bird.label for bird in self._birds])
        self._is_test = np.array([bird.is_test for bird in self._birds])
        self._agrees = np.array([bird.label == bird.place for bird in self._birds])

        clients = settings.clients or 1
        rng = self._rng("species")
        self.subsets: list[list[int]] = [[] for _ in range(clients)]
        for label, count in enumerate(map(int, card["protocol"]["shared-species"])):
            kinds = rng.permutation(np.unique(self._species[self._label == label])).tolist()
            for client, subset in enumerate(self.subsets):
                subset += kinds[:count] + kinds[count + client :: clients]
        trains = np.flatnonzero(~self._is_test)
        firsts = trains[first_occurrences(self._photo[trains])]
        rng = self._rng("deal")
        shards = partitions.partition_by_subset(self._species[firsts], self.subsets, rng)
        self.sources, self.targets = [f"client-{index}" for index in range(clients)], ["test"]
        self._chosen = {}
        for site, shard in zip(self.sources, shards, strict=True):
            own = trains[np.isin(self._photo[trains], self._photo[firsts[shard]])]
            rng = self._rng(site, "places")
            self._chosen[site] = self._draw(draw_source_p(settings, rng), own, rng, is_test=False)
        if min(map(len, self._chosen.values())) < 2:
            raise InputError(
                f"{settings.data!r} has too few images for {clients} clients at this 'source-p'. "
                "Lower 'clients', or use the card waterbirds-rebuilt."
            )

    def _draw(self, p: float, rows: Indices, rng: np.random.Generator, is_test: bool) -> Indices:
        """As many of `rows` as can be, each bird once, with a share p on its class's background."""
        chosen = []
        for label in (0, 1):
            own = rng.permutation(rows[self._label[rows] == label])
            agreeing, other = own[self._agrees[own]], own[~self._agrees[own]]
            if is_test:  # a test has the same size at every p
                total = min(len(agreeing), len(other))
            else:
                limits = len(agreeing) / max(p, 1e-9), len(other) / max(1 - p, 1e-9)
                total = int(min(*limits, len(np.unique(self._photo[own]))))
            agreeing = agreeing[: round(p * total)]
            other = other[~np.isin(self._photo[other], self._photo[agreeing])]
            chosen += [agreeing, other[: total - len(agreeing)]]
        return np.sort(np.concatenate(chosen))

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        """A source's training and validation birds, or the target's test at each p."""
        is_test = site in self.targets
        rows = np.flatnonzero(self._is_test == is_test)
        if is_test not in self._decoded:
            records = as_collection([self._birds[row] for row in rows]).records
            name = "test" if is_test else "train"
            domain = decode_domain(name, records, preprocessing, Reader.of(self._settings))
            check_readable(self._settings.data, len(domain.records), domain.skipped, self._settings)
            self._decoded[is_test] = domain
        domain = self._decoded[is_test]
        readable = rows[domain.images.rows]
        skipped = domain.skipped if site in (self.sources[0], "test") else {}
        if not is_test:
            images = replace(domain.images, minority=~self._agrees[readable])
            images = images.take(np.flatnonzero(np.isin(readable, self._chosen[site])))
            share = self._settings.validation_share
            splits = partitions.train_and_validation(images, share, self._rng(site, "validation"))
            return SiteData(domain.classes, splits, skipped)
        subsets = tuple(np.isin(self._species[readable], subset) for subset in self.subsets)
        images = replace(domain.images, subsets=subsets)
        tests = {}
        for p in self._settings.test_p:
            chosen = self._draw(p, readable, self._rng("test"), is_test=True)
            tests[name_of_test(p)] = images.take(np.searchsorted(readable, chosen))
        return SiteData(domain.classes, tests, skipped)
