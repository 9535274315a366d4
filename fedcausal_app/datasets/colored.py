"""The spurious-correlation protocol of FedUni's appendix D.

Kinds 0 to 4 are class 0 and kinds 5 to 9 are class 1. With probability p an image has its class's
colour (green for class 0, red for class 1), and otherwise the other one.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedcausal_app.datasets.grey import read_grey
from fedcausal_app.datasets.images import crop_and_resize
from fedcausal_app.datasets.partitions import deal_by_subset, draw_subsets, train_and_validation
from fedcausal_app.datasets.types import Indices, Pixels, SiteData, Split
from fedcausal_app.errors import InputError
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.seeds import derive_seed
from fedcausal_app.settings import Settings

RED, GREEN = 0, 1
_LARGEST_KEPT = 64


class ColoredData:
    """Each source has a few kinds of each class and a high p. The target tests every p."""

    def __init__(self, card: Mapping[str, Any], settings: Settings) -> None:
        if settings.target:
            raise InputError(
                f"{settings.data!r} has no domains to hold out: it is tested at p=0.0 to p=1.0. "
                "Leave 'target' unset."
            )
        self._settings = settings
        self._classes = tuple(card["classes"])
        self._protocol = card["protocol"]
        self._train, self._test = read_grey(card["source"])

        clients = settings.clients or 1
        rng, size = self._rng("subsets"), int(self._protocol["kinds-per-class"])
        low, high = (draw_subsets(kinds, size, clients, rng) for kinds in (range(5), range(5, 10)))
        self.subsets = [first + second for first, second in zip(low, high, strict=True)]
        self._hands = deal_by_subset(self._train[1], self.subsets, self._rng("deal"))
        if min(map(len, self._hands)) < 2:
            raise InputError(
                f"{settings.data!r} has too few images for {clients} clients. Lower 'clients'."
            )
        self.sources = [f"client-{index}" for index in range(clients)]
        self.targets = ["test"]

    def _rng(self, *purpose: str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._settings.seed, *purpose))

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        if site in self.targets:
            return SiteData(self._classes, self._tests(preprocessing))
        hand = self._hands[self.sources.index(site)]
        images, kinds = self._train[0][hand], self._train[1][hand]
        rng = self._rng(site, "colour")
        lowest, highest = map(float, self._protocol["source-p"])
        p = rng.uniform(lowest, highest)
        agrees = rng.random(len(kinds)) < p
        painted = _choose_colours(_Painted(images, preprocessing), kinds, agrees)
        share = self._settings.validation_share
        splits = train_and_validation(painted, share, self._rng(site, "validation"))
        return SiteData(self._classes, splits)

    def _tests(self, preprocessing: Preprocessing) -> dict[str, Split]:
        images, kinds = self._test
        store = _Painted(images, preprocessing)
        subsets = tuple(np.isin(kinds, subset) for subset in np.unique(self.subsets, axis=0))
        # One draw serves every p, so the tests differ by colour alone and not by luck.
        draw = self._rng("test", "colour").random(len(kinds))
        return {
            f"p={p:.1f}": replace(
                _choose_colours(store, kinds, draw < p), subsets=subsets, minority=None
            )
            for p in map(float, self._protocol["test-p"])
        }


class _Painted:
    """Image i in red at row 2i, and in green at row 2i + 1."""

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
        resized = (crop_and_resize(Image.fromarray(one), self._preprocessing) for one in images)
        return np.stack([np.asarray(one) for one in resized])


def _choose_colours(store: _Painted, kinds: Indices, agrees: NDArray[np.bool_]) -> Split:
    labels = (kinds >= 5).astype(np.int64)
    colours = np.where(agrees == (labels == 0), GREEN, RED)
    return Split(store, 2 * np.arange(len(kinds)) + colours, labels, minority=~agrees)
