"""`Split`, `SiteData` and `FederatedData`: the decoded images that a site works on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.names import name_key
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import Scale
from fedcausal_app.errors import DataError
from fedcausal_app.settings.listing import TaskName, task_name

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]
UNKNOWN = -1  # in place of a label, or of a finding's 1 or 0


class Store(Protocol):
    """Pixels as (image, 3, size, size), or a frozen encoder's (image, view, feature)."""

    def __getitem__(self, rows: Indices, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class JoinedStore:
    """Rows of several stores as one `Store`. Only the rows that are asked for are read."""

    stores: Sequence[Store]
    owners: Indices  # for each row, the number of its store
    rows: Indices  # and its row in that store

    def __getitem__(self, positions: Indices | slice) -> NDArray[Any]:
        first = self.stores[self.owners[0]][self.rows[:1]]
        owners, rows = self.owners[positions], self.rows[positions]
        values = np.empty((len(rows), *first.shape[1:]), first.dtype)
        for owner in np.unique(owners):
            values[owners == owner] = self.stores[owner][rows[owners == owner]]
        return values


@dataclass(frozen=True)
class Split:
    """Labelled examples, as rows of a store that may be on disk. A site's splits share a store.

    `labels` are classes' numbers. In a multi-label task they are 1, 0 or `UNKNOWN`, as
    (example, finding).
    """

    store: Store
    rows: Indices
    labels: Indices
    # Masks over `rows`. The lowest accuracy among them is reported as `worst_accuracy`.
    subsets: tuple[NDArray[np.bool_], ...] = ()
    # The rows on which a benchmark's shortcut points to the wrong label.
    minority: NDArray[np.bool_] | None = None
    # The rows of a test that no source has, if a source has some of the others.
    novel: NDArray[np.bool_] | None = None
    # For each row, a number that the images of one patient, and equal pictures, share.
    units: Indices | None = None
    # Each row's `CaseImages`. Until they are encoded, the store has one picture of each case.
    cases: NDArray[np.object_] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_multi_label(self) -> bool:
        """Whether `labels` has a column for each finding."""
        return self.labels.ndim == 2

    @property
    def unit_numbers(self) -> Indices:
        """`units`, or else a number of its own for each example."""
        return np.arange(len(self)) if self.units is None else self.units

    @property
    def strata(self) -> Indices:
        """What a sample keeps in proportion: each example's class, or its rarest finding."""
        if not self.is_multi_label:
            return self.labels
        is_present = self.labels == 1
        rarest = np.where(is_present, is_present.sum(axis=0), np.inf).argmin(axis=1)
        return np.where(is_present.any(axis=1), 1 + rarest, 0)

    def at_once(self, wanted: int) -> int:
        """How many examples to load together. Of large cases, that is fewer than `wanted`."""
        return min(wanted, getattr(self.store, "most_at_once", wanted))

    def inputs(self, positions: Indices | slice) -> NDArray[Any]:
        """Load the images, or their cached features, at these positions."""
        return np.ascontiguousarray(self.store[self.rows[positions]])

    def chunks(self, size: int) -> Iterator[NDArray[Any]]:
        """Yield all inputs in order, in batches of at most `size`."""
        size = self.at_once(size)
        return (self.inputs(slice(start, start + size)) for start in range(0, len(self), size))

    def take(self, positions: Indices) -> "Split":
        """The subset at these positions. No image is copied."""
        return Split(
            self.store,
            self.rows[positions],
            self.labels[positions],
            tuple(subset[positions] for subset in self.subsets),
            None if self.minority is None else self.minority[positions],
            None if self.novel is None else self.novel[positions],
            None if self.units is None else self.units[positions],
            None if self.cases is None else self.cases[positions],
        )

    def without_copies(self) -> "Split":
        """The images of a test that no source has."""
        return self if self.novel is None else self.take(np.flatnonzero(self.novel))

    def relabel(self, local: Sequence[str], shared: Sequence[str]) -> "Split":
        """Renumber the labels from the classes `local` to `shared`, dropping those it lacks."""
        number = {name_key(name): index for index, name in enumerate(shared)}
        renumbered = np.array([number.get(name_key(name), -1) for name in local], dtype=np.int64)
        if self.is_multi_label:
            labels = np.full((len(self), len(shared)), UNKNOWN)
            labels[:, renumbered[renumbered >= 0]] = self.labels[:, renumbered >= 0]
        else:
            labels = renumbered[self.labels]
        return replace(self, labels=labels).take(np.flatnonzero(has_label(labels)))


def has_label(labels: Indices) -> NDArray[np.bool_]:
    """For each example, whether its class, or any of its findings, is known."""
    return np.asarray((labels != UNKNOWN).any(axis=1) if labels.ndim == 2 else labels != UNKNOWN)


def concatenated(splits: Sequence[Split], store: Store, rows: Indices) -> Split:
    """The splits' examples one after the other, as these `rows` of this `store`."""

    def joined(name: str) -> Any:
        parts = [getattr(split, name) for split in splits]
        return None if any(part is None for part in parts) else np.concatenate(parts)

    return Split(store, rows, **{n: joined(n) for n in ("labels", "minority", "units", "cases")})


class Seen(NamedTuple):
    """Images that a run has used, so that they can be told from new ones later."""

    pictures: NDArray[np.bytes_]  # a hash of each one's pixels, or of each file of the cases
    is_trained: bool  # they, or their copies or patients, trained. If not, they only validated
    entry: str  # of the cache, in which near copies are looked up. Empty if they are not
    rows: Indices  # in that entry


@dataclass(frozen=True)
class SiteData:
    """One site's images. A source has the splits `train` and `validation`, a target its tests."""

    classes: tuple[str, ...]
    splits: dict[str, Split]
    skipped: dict[str, str] = field(default_factory=dict)  # path: why it could not be read
    domain: str | None = None  # shared by the sites that divide one domain's images
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # how its data was read
    scale: Scale | None = None  # of its deep images
    seen: tuple[Seen, ...] = ()
    faults: tuple[DataError, ...] = ()  # that stop a new run. One that has begun goes on
    features: str = ""  # the backbone's name, if its cases are files of features
    case_depth: int = 0  # as the setting, for a model to make cases of new files alike

    @property
    def task(self) -> TaskName:
        """The kind of its examples and their labels."""
        split = next(iter(self.splits.values()), None)  # a user's own loaders have none
        if split is None:
            return "single-label"
        return task_name(split.is_multi_label, split.cases is not None)


class FederatedData(Protocol):
    """A dataset divided into sites: `sources` train, and `targets` only test."""

    sources: list[str]
    targets: list[str]

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        """One site's images. The result never depends on which were loaded before."""
