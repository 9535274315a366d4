"""A domain's images, decoded, and what ties images to one another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.datasets.cache import decode_all
from fedcausal_app.datasets.records import Record, describe
from fedcausal_app.datasets.snapshot import check_contents
from fedcausal_app.datasets.types import Indices, Split
from fedcausal_app.errors import InputError
from fedcausal_app.names import name_key, spellings
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.seeds import derive_seed
from fedcausal_app.settings import Settings


@dataclass(frozen=True)
class DecodedDomain:
    """The readable images of one domain. `records` and `pictures` follow `images`."""

    classes: tuple[str, ...]
    images: Split
    records: list[Record]
    pictures: NDArray[np.bytes_]  # equal for duplicates
    skipped: dict[str, str]


def check_readable(name: str, readable: int, skipped: dict[str, str], settings: Settings) -> None:
    total, limit = readable + len(skipped), settings.max_unreadable
    if skipped and (len(skipped) > limit * total or not readable):
        path, reason = next(iter(skipped.items()))
        raise InputError(
            f"{len(skipped):,} of the {total:,} files of {name!r} cannot be used, such as {path} "
            f"({reason}). `fedcausal inspect` lists them. Repair them, or raise 'max-unreadable' "
            f"from {limit:g}."
        )


def shelve(domain: str, records: Sequence[Record], preprocessing: Preprocessing) -> DecodedDomain:
    decoded = decode_all([record.image for record in records], preprocessing, domain)
    check_contents(records, decoded.contents)
    rows = np.delete(np.arange(len(records)), list(decoded.unreadable))
    readable = [records[row] for row in rows.tolist()]
    classes = spellings(record.label for record in readable)
    number = {key: index for index, key in enumerate(classes)}
    labels = np.array([number[name_key(record.label)] for record in readable], np.int64)
    units = [
        derive_seed(0, name_key(group))
        if (group := records[row].group)
        else int(decoded.pictures[row][:15], 16)
        for row in rows.tolist()
    ]
    return DecodedDomain(
        tuple(classes.values()),
        Split(decoded.store, rows, labels, units=np.array(units, np.int64)),
        readable,
        np.array(decoded.pictures, dtype=np.bytes_)[rows],
        {describe(records[row], row): reason for row, reason in decoded.unreadable.items()},
    )


def tie(shelves: Sequence[DecodedDomain]) -> list[Indices]:
    """A unit number for each image. Duplicates and images of one group share a unit."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    pictures = np.concatenate([shelf.pictures for shelf in shelves])
    units = np.unique(pictures, return_inverse=True)[1]
    groups = [name_key(record.group) for shelf in shelves for record in shelf.records]
    if len(grouped := np.flatnonzero(groups)):
        nodes = len(units) + np.unique(np.array(groups)[grouped], return_inverse=True)[1]
        links = coo_array((np.ones(len(nodes)), (units[grouped], nodes)), (2 * len(units),) * 2)
        units = connected_components(links, directed=False)[1][units]
    return np.split(units, np.cumsum([len(shelf.records) for shelf in shelves])[:-1])


def firsts(values: NDArray[np.generic]) -> Indices:
    """The position of each value's first occurrence, in order."""
    return np.sort(np.unique(values, return_index=True)[1])
