"""What a dataset gives to a site."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.preprocessing import Preprocessing

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Split:
    """Some rows of an array of images, which may be on disk and shared with other splits."""

    store: Pixels  # (N, 3, size, size)
    rows: Indices
    labels: Indices
    # Masks over `rows`. The lowest accuracy among them is reported as `worst_accuracy`.
    subsets: tuple[NDArray[np.bool_], ...] = ()
    # The rows on which a benchmark's shortcut points to the wrong label.
    minority: NDArray[np.bool_] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def pixels(self, positions: Indices | slice) -> Pixels:
        return np.ascontiguousarray(self.store[self.rows[positions]])

    def take(self, positions: Indices) -> "Split":
        return Split(
            self.store,
            self.rows[positions],
            self.labels[positions],
            tuple(subset[positions] for subset in self.subsets),
            None if self.minority is None else self.minority[positions],
        )

    def relabel(self, own: Sequence[str], shared: Sequence[str]) -> "Split":
        """Number the labels by the shared class list, and leave out classes that it lacks."""
        number = {name: index for index, name in enumerate(shared)}
        labels = np.array([number.get(name, -1) for name in own], dtype=np.int64)[self.labels]
        return replace(self, labels=labels).take(np.flatnonzero(labels >= 0))


@dataclass(frozen=True)
class SiteData:
    """A source has the splits `train` and `validation`; a target has one for each test."""

    classes: tuple[str, ...]
    splits: dict[str, Split]
    skipped: dict[str, str] = field(default_factory=dict)  # path: why it could not be read


class FederatedData(Protocol):
    sources: list[str]
    targets: list[str]

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        """One site's images. The result depends on the seed and the site, and on nothing else."""
        ...
