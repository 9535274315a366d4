"""The coloured benchmarks, by the spurious-correlation protocol of FedUni's appendix D.

A kind is one of the ten original labels. Kinds 0 to 4 are class 0 and kinds 5 to 9 are class 1.
With probability p an image has its class's colour (green for class 0, red for class 1), and
otherwise the other one.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.seeds import derive_rng
from fedcausal_app.datasets import partitions
from fedcausal_app.datasets.cards import obtain
from fedcausal_app.datasets.fitting import crop_and_resize_grey
from fedcausal_app.datasets.formats import Labelled
from fedcausal_app.datasets.layouts import Spec, read_arrays
from fedcausal_app.datasets.records import Collection, Record
from fedcausal_app.datasets.spurious import draw_source_p, name_of_test, refuse_domain_settings
from fedcausal_app.datasets.types import Indices, Pixels, SiteData, Split
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

RED, GREEN = 0, 1
_LARGEST_KEPT = 64  # px; larger images are resized batch by batch


class ColoredData:
    """A coloured benchmark as `FederatedData`.

    Each source has a few kinds of each class and a high p. The one target is tested at every p.
    """

    def __init__(self, card: Spec, settings: DataSettings) -> None:
        refuse_domain_settings(settings)
        self._settings = settings
        self._classes = tuple(card["classes"])
        self._rng = partial(derive_rng, settings.seed)
        self._train, self._test = _read_grey(card, settings)

        clients = settings.clients or 1
        size = int(card["protocol"]["kinds-per-class"])
        rng = self._rng("subsets")
        low = partitions.draw_subsets(range(5), size, clients, rng)
        high = partitions.draw_subsets(range(5, 10), size, clients, rng)
        self.subsets = [first + second for first, second in zip(low, high, strict=True)]
        self._rows = partitions.partition_by_subset(self._train[1], self.subsets, self._rng("deal"))
        if min(map(len, self._rows)) < 2:
            raise InputError(
                f"{settings.data!r} has too few images for {clients} clients. Lower 'clients'."
            )
        self.sources = [f"client-{index}" for index in range(clients)]
        self.targets = ["test"]

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        """A source's training and validation images, or the target's test at each p."""
        if site in self.targets:
            return SiteData(self._classes, self._tests(preprocessing))
        rows = self._rows[self.sources.index(site)]
        images, kinds = self._train[0][rows], self._train[1][rows]
        rng = self._rng(site, "colour")
        p = draw_source_p(self._settings, rng)
        agrees = rng.random(len(kinds)) < p
        painted = _choose_colours(_Painted(images, preprocessing), kinds, agrees)
        share = self._settings.validation_share
        splits = partitions.train_and_validation(painted, share, self._rng(site, "validation"))
        return SiteData(self._classes, splits)

    def _tests(self, preprocessing: Preprocessing) -> dict[str, Split]:
        images, kinds = self._test
        store = _Painted(images, preprocessing)
        subsets = tuple(np.isin(kinds, subset) for subset in np.unique(self.subsets, axis=0))
        # One draw serves every p, so the tests differ by colour alone and not by luck.
        draw = self._rng("test", "colour").random(len(kinds))
        tests = {}
        for p in self._settings.test_p:
            painted = _choose_colours(store, kinds, draw < p)
            tests[name_of_test(p)] = replace(painted, subsets=subsets, minority=None)
        return tests


def _read_grey(card: Spec, settings: DataSettings) -> tuple[Labelled, Labelled]:
    """The training and the test images, each with its kind from 0 to 9."""
    if "sets" in card:
        parts = dict(read_arrays(*obtain(card["sets"][0]), settings))
        return parts["train"], parts["test"]
    from sklearn.datasets import load_digits

    values, kinds = load_digits(return_X_y=True)
    images = np.rint(values.reshape(-1, 8, 8) * 255 / 16).astype(np.uint8)
    # The same test images for every seed, as with a dataset that has an official split.
    train, test = partitions.hold_out(kinds, 0.2, np.random.default_rng(0))
    return (images[train], kinds[train]), (images[test], kinds[test])


def as_collection(card: Spec, settings: DataSettings) -> Collection:
    """The grey images, before they are painted."""
    records = []
    for part, (images, kinds) in zip(("train", "test"), _read_grey(card, settings), strict=True):
        for image, kind in zip(images, kinds, strict=True):
            records.append(Record(image, card["classes"][int(kind >= 5)], settings.data, part))
    return Collection(records)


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


def _choose_colours(store: _Painted, kinds: Indices, agrees: NDArray[np.bool_]) -> Split:
    labels = (kinds >= 5).astype(np.int64)
    colours = np.where(agrees == (labels == 0), GREEN, RED)
    return Split(store, 2 * np.arange(len(kinds)) + colours, labels, minority=~agrees)
