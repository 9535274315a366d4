"""Benchmarks with a spurious correlation, by the protocol of FedUni's appendix D.

With probability p, an image's colour or background agrees with its class. Each source has a high p
and a subset of the subclasses (digits, or bird species). The one target is tested at every p.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.seeds import derive_rng
from fedcausal_app.datasets.benchmarks.cards import obtain
from fedcausal_app.datasets.benchmarks.layouts import LabelledArrays, Spec, read_parts, reading
from fedcausal_app.datasets.cache.images import DecodedDomain, check_readable, decode_domain
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.datasets.images.resize import crop_and_resize_grey
from fedcausal_app.datasets.listing.folders import find_images
from fedcausal_app.datasets.listing.tables import read_table
from fedcausal_app.datasets.records import Collage, Collection, ImageSource, Record
from fedcausal_app.datasets.splits import partitions
from fedcausal_app.datasets.types import Indices, Pixels, SiteData, Split
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

_RED, _GREEN = 0, 1
_LARGEST_KEPT = 64  # px; larger images are resized batch by batch
_FOR_DOMAINS = ["target", "domains", "clients_per_domain", "dirichlet", "classes_per_client"]
_FOR_DOMAINS += ["test_share", "images_per_domain"]


class _SpuriousData:
    """What the benchmarks share: their sites, each source's p, and its validation split."""

    def __init__(self, settings: DataSettings) -> None:
        if key := next((key for key in _FOR_DOMAINS if getattr(settings, key)), None):
            raise InputError(
                f"{settings.data!r} has no domains to hold out or divide: it has its own protocol, "
                f"and is tested at each 'test-p'. Leave {key.replace('_', '-')!r} unset."
            )
        self._settings, self._rng = settings, partial(derive_rng, settings.seed)
        self._test_p = {f"p={float(p)}": p for p in settings.test_p}  # by the test's name
        self.sources = [f"client-{index}" for index in range(settings.clients or 1)]
        self.targets = ["test"]

    def _source_p(self, rng: np.random.Generator) -> float:
        return rng.uniform(min(self._settings.source_p), max(self._settings.source_p))

    def _split(self, site: str, images: Split) -> dict[str, Split]:
        share, rng = self._settings.validation_share, self._rng(site, "validation")
        train, validation = partitions.hold_out(images.labels, share, rng)
        return {"train": images.take(train), "validation": images.take(validation)}


class ColoredData(_SpuriousData):
    """Digits 0 to 4 are class 0, whose colour is green. Digits 5 to 9 are class 1, and red."""

    def __init__(self, card: Spec, settings: DataSettings) -> None:
        super().__init__(settings)
        self._classes, self._parts = tuple(card["classes"]), _read_grey(card, settings)
        clients, size = len(self.sources), int(card["protocol"]["kinds-per-class"])
        rng = self._rng("subsets")
        low = partitions.draw_subsets(range(5), size, clients, rng)
        high = partitions.draw_subsets(range(5, 10), size, clients, rng)
        self.subsets = [first + second for first, second in zip(low, high, strict=True)]
        digits = self._parts["train"][1]
        self._rows = partitions.partition_by_subset(digits, self.subsets, self._rng("deal"))
        if min(map(len, self._rows)) < 2:
            raise InputError(
                f"{settings.data!r} has too few images for {clients} clients. Lower 'clients'."
            )

    @staticmethod
    def collection(card: Spec, settings: DataSettings) -> Collection:
        """The grey images, before they are painted."""
        records = [
            Record(image, card["classes"][int(digit >= 5)], settings.data, part)
            for part, (images, digits) in _read_grey(card, settings).items()
            for image, digit in zip(images, digits, strict=True)
        ]
        return Collection(records)

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        """A source's training and validation images, or the target's test at each p."""
        images, digits = self._parts["test" if site in self.targets else "train"]
        rng = self._rng(site, "colour")
        if site in self.sources:
            rows, p = self._rows[self.sources.index(site)], self._source_p(rng)
            agrees = rng.random(len(rows)) < p
            painted = _Painted(images[rows], preprocessing).split(digits[rows], agrees)
            return SiteData(self._classes, self._split(site, replace(painted, minority=~agrees)))
        store = _Painted(images, preprocessing)
        subsets = tuple(np.isin(digits, subset) for subset in np.unique(self.subsets, axis=0))
        # One draw serves every p, so the tests differ by colour alone and not by luck.
        draw = rng.random(len(digits))
        tests = {
            name: replace(store.split(digits, draw < p), subsets=subsets)
            for name, p in self._test_p.items()
        }
        return SiteData(self._classes, tests)


def _read_grey(card: Spec, settings: DataSettings) -> dict[str, LabelledArrays]:
    """The `train` and the `test` images, each with its original label from 0 to 9."""
    if "sets" in card:
        return read_parts(*obtain(card["sets"][0]), settings)
    from sklearn.datasets import load_digits

    values, digits = load_digits(return_X_y=True)
    images = np.rint(values.reshape(-1, 8, 8) * 255 / 16).astype(np.uint8)
    # The same test images for every seed, as with a dataset that has an official split.
    train, test = partitions.hold_out(digits, 0.2, np.random.default_rng(0))
    return {"train": (images[train], digits[train]), "test": (images[test], digits[test])}


class _Painted:
    """A `Store` of grey images in both colours: image i is red at row 2i and green at 2i + 1."""

    def __init__(self, images: Pixels, preprocessing: Preprocessing) -> None:
        self._images, self._preprocessing = images, preprocessing
        # Enlarged for a pretrained encoder, all of them would take gigabytes.
        self._resized = self._resize(images) if preprocessing.size <= _LARGEST_KEPT else None

    def __getitem__(self, rows: Indices) -> Pixels:
        image, colour = np.divmod(rows, 2)
        grey = self._resize(self._images[image]) if self._resized is None else self._resized[image]
        painted = np.zeros((len(rows), 3, *grey.shape[1:]), dtype=np.uint8)
        painted[np.arange(len(rows)), colour] = grey
        return painted

    def _resize(self, images: Pixels) -> Pixels:
        parts = np.array_split(images, 1 + len(images) // 1024)
        return np.concatenate([crop_and_resize_grey(part, self._preprocessing) for part in parts])

    def split(self, digits: Indices, agrees: NDArray[np.bool_]) -> Split:
        """Each image once: in its class's colour where it `agrees`, and else in the other."""
        labels = (digits >= 5).astype(np.int64)
        colours = np.where(agrees == (labels == 0), _GREEN, _RED)
        return Split(self, 2 * np.arange(len(digits)) + colours, labels)


class Bird(NamedTuple):
    """One image of a bird on a background."""

    image: ImageSource
    photo: str  # `species/file`: the same for one bird on either background
    label: int
    place: int  # 0 on land, 1 on water
    is_test: bool

    def record(self) -> Record:
        """The bird as a record, with its background as the domain."""
        label, place = ("landbird", "waterbird")[self.label], ("land", "water")[self.place]
        return Record(self.image, label, place, "test" if self.is_test else "train")


def _read_birds(card: Spec) -> list[Bird]:
    """List the official Waterbirds, or compose them from CUB and Places, as the card says."""
    folder, *others = (obtain(dataset)[1] for dataset in card["sets"])
    if others:
        return _composed_birds(card["protocol"], folder, *others)
    with reading(folder / "metadata.csv"):
        table = read_table(folder / "metadata.csv", lambda names: 2 * ("img_filename" in names))
        columns = map(table.column, ("img_filename", "y", "place", "split"))
        return [
            Bird(folder / name, name, int(label), int(place), split == "2")
            for name, label, place, split in zip(*columns, strict=True)
            if name
        ]


def _composed_birds(protocol: Spec, cub: Path, masks: Path, places: Path) -> list[Bird]:
    """Every bird on both backgrounds, so that any p can use them all."""
    with reading(cub):
        names, trains = (
            dict(line.split() for line in (cub / file).read_text().splitlines() if line.strip())
            for file in ("images.txt", "train_test_split.txt")
        )
    backgrounds: dict[tuple[int, bool], Iterator[Path]] = {}
    for place, kinds in enumerate(protocol["places"]):
        scenes = [path for kind in kinds for path in find_images(places / kind)]
        if len(scenes) < 2:
            raise InputError(f"{places} has too few images in {', '.join(kinds)}. Add them.")
        shuffled = [scenes[index] for index in np.random.RandomState(0).permutation(len(scenes))]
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


class WaterbirdsData(_SpuriousData):
    """Waterbirds, where a waterbird's usual background is water and a landbird's is land."""

    def __init__(self, card: Spec, settings: DataSettings) -> None:
        super().__init__(settings)
        self._birds = _read_birds(card)
        self._decoded: dict[str, DecodedDomain] = {}  # by part
        _, photos, *columns = zip(*self._birds, strict=True)
        self._label, places, self._is_test = map(np.array, columns)
        self._agrees = self._label == places
        self._photo = np.unique(photos, return_inverse=True)[1]
        self._species = np.unique([name.split("/")[0] for name in photos], return_inverse=True)[1]

        clients, rng = len(self.sources), self._rng("species")
        self.subsets: list[list[int]] = [[] for _ in self.sources]
        for label, count in enumerate(map(int, card["protocol"]["shared-species"])):
            species = rng.permutation(np.unique(self._species[self._label == label])).tolist()
            for client, subset in enumerate(self.subsets):
                subset += species[:count] + species[count + client :: clients]
        trains = np.flatnonzero(~self._is_test)
        firsts = trains[partitions.first_occurrences(self._photo[trains])]
        rng = self._rng("deal")
        shards = partitions.partition_by_subset(self._species[firsts], self.subsets, rng)
        self._chosen = {}
        for site, shard in zip(self.sources, shards, strict=True):
            rows = trains[np.isin(self._photo[trains], self._photo[firsts[shard]])]
            rng = self._rng(site, "places")
            self._chosen[site] = self._draw(self._source_p(rng), rows, rng, is_test=False)
        if min(map(len, self._chosen.values())) < 2:
            raise InputError(
                f"{settings.data!r} has too few images for {clients} clients at this 'source-p'. "
                "Lower 'clients', or use the card waterbirds-rebuilt."
            )

    @staticmethod
    def collection(card: Spec, settings: DataSettings) -> Collection:
        """Every bird, before any is drawn."""
        return Collection([bird.record() for bird in _read_birds(card)])

    def _draw(self, p: float, rows: Indices, rng: np.random.Generator, is_test: bool) -> Indices:
        """As many of `rows` as can be, each bird once, with a share p on its class's background."""
        chosen = []
        for label in (0, 1):
            birds = rng.permutation(rows[self._label[rows] == label])
            agreeing, other = birds[self._agrees[birds]], birds[~self._agrees[birds]]
            if is_test:  # a test has the same size at every p
                total = min(len(agreeing), len(other))
            else:
                limits = len(agreeing) / max(p, 1e-9), len(other) / max(1 - p, 1e-9)
                total = int(min(*limits, len(np.unique(self._photo[birds]))))
            agreeing = agreeing[: round(p * total)]
            other = other[~np.isin(self._photo[other], self._photo[agreeing])]
            chosen += [agreeing, other[: total - len(agreeing)]]
        return np.sort(np.concatenate(chosen))

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        """A source's training and validation birds, or the target's test at each p."""
        part = "test" if site in self.targets else "train"
        rows = np.flatnonzero(self._is_test == (part == "test"))
        if part not in self._decoded:
            records = [self._birds[row].record() for row in rows]
            domain = decode_domain(part, records, preprocessing, Reader.of(self._settings))
            check_readable(self._settings.data, len(domain.records), domain.skipped, self._settings)
            self._decoded[part] = domain
        domain = self._decoded[part]
        readable = rows[domain.images.rows]
        skipped = domain.skipped if site in (self.sources[0], "test") else {}
        if part == "train":
            images = replace(domain.images, minority=~self._agrees[readable])
            images = images.take(np.flatnonzero(np.isin(readable, self._chosen[site])))
            return SiteData(domain.classes, self._split(site, images), skipped)
        subsets = tuple(np.isin(self._species[readable], subset) for subset in self.subsets)
        images, tests = replace(domain.images, subsets=subsets), {}
        for name, p in self._test_p.items():
            chosen = self._draw(p, readable, self._rng("test"), is_test=True)
            tests[name] = images.take(np.searchsorted(readable, chosen))
        return SiteData(domain.classes, tests, skipped)
