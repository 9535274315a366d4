"""All sources' images as one site, for the method `pooled`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.names import spellings
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets.types import FederatedData, Indices, SiteData, Split
from fedcausal_app.errors import InputError

POOLED = "pooled"


class PooledData:
    """`FederatedData` with one source, which joins the splits of all the sources in `members`."""

    def __init__(self, data: FederatedData) -> None:
        if POOLED in data.targets:
            raise InputError(f"A target is called {POOLED!r}, like the pooled site. Rename it.")
        self._data = data
        self.members = data.sources
        self.sources, self.targets = [POOLED], data.targets

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        """A target's own images, or for the pooled site those of all sources."""
        members = [self._data.load(name, preprocessing) for name in self.members]
        if site != POOLED:
            target = self._data.load(site, preprocessing)
            is_known = target.domain and target.domain in {one.domain for one in members}
            return replace(target, domain=POOLED) if is_known else target

        classes = tuple(spellings(name for one in members for name in one.classes).values())
        parts = [
            one.splits[name].relabel(one.classes, classes)
            for name in ("train", "validation")
            for one in members
        ]
        has_minority = all(part.minority is not None for part in parts)
        units = [part.units for part in parts if part.units is not None]
        whole = Split(
            _Chained(parts),
            np.arange(sum(map(len, parts))),
            np.concatenate([part.labels for part in parts]),
            minority=np.concatenate([part.minority for part in parts]) if has_minority else None,
            units=np.concatenate(units) if len(units) == len(parts) else None,
        )
        train, validation = np.split(whole.rows, [sum(map(len, parts[: len(members)]))])
        return SiteData(
            classes,
            {"train": whole.take(train), "validation": whole.take(validation)},
            {path: why for one in members for path, why in one.skipped.items()},
            POOLED,
            [warning for one in members for warning in one.warnings],
            [note for one in members for note in one.notes],
            next((one.scale for one in members if one.scale), None),
            tuple(seen for one in members for seen in one.seen),
            tuple(fault for one in members for fault in one.faults),
        )


class _Chained:
    """Several splits' images as one store, without a copy of them."""

    def __init__(self, splits: Sequence[Split]) -> None:
        self._splits = splits
        self._starts = np.cumsum([0, *map(len, splits)])

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        first = self._splits[0].inputs(slice(1))
        images = np.empty((len(rows), *first.shape[1:]), first.dtype)
        for owner in np.unique(owners):
            own = owners == owner
            images[own] = self._splits[owner].inputs(rows[own] - self._starts[owner])
        return images
