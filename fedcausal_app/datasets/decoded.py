"""Decode a domain's images, and find the duplicates and groups that must stay together."""

from collections.abc import Mapping, Sequence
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
from fedcausal_app.settings.schema import DataSettings


@dataclass(frozen=True)
class DecodedDomain:
    """The readable images of one domain. `images`, `records` and `pictures` are in one order."""

    classes: tuple[str, ...]
    images: Split
    records: list[Record]
    pictures: NDArray[np.bytes_]  # a hash of each image's pixels, equal for duplicates
    skipped: dict[str, str]  # path: why it could not be read


def check_readable(
    name: str, readable: int, skipped: dict[str, str], settings: DataSettings
) -> None:
    """Raise `InputError` if more than the share `max-unreadable` of the files was skipped."""
    total, limit = readable + len(skipped), settings.max_unreadable
    if skipped and (len(skipped) > limit * total or not readable):
        path, reason = next(iter(skipped.items()))
        raise InputError(
            f"{len(skipped):,} of the {total:,} files of {name!r} cannot be used, such as {path} "
            f"({reason}). `fedcausal inspect` lists them. Repair them, or raise 'max-unreadable' "
            f"from {limit:g}."
        )


def decode_domain(
    domain: str, records: Sequence[Record], preprocessing: Preprocessing
) -> DecodedDomain:
    """Decode a domain's images through the cache, and number their classes."""
    decoded = decode_all([record.image for record in records], preprocessing, domain)
    check_contents(records, decoded.contents)
    rows = np.delete(np.arange(len(records)), list(decoded.unreadable))
    readable = [records[row] for row in rows.tolist()]
    pictures = np.array(decoded.pictures, dtype=np.bytes_)[rows]
    classes = spellings(record.label for record in readable)
    number = {key: index for index, key in enumerate(classes)}
    labels = np.array([number[name_key(record.label)] for record in readable], np.int64)
    units = [
        derive_seed(0, name_key(record.group)) if record.group else int(picture[:15], 16)
        for record, picture in zip(readable, pictures, strict=True)
    ]
    return DecodedDomain(
        tuple(classes.values()),
        Split(decoded.store, rows, labels, units=np.array(units, np.int64)),
        readable,
        pictures,
        {describe(records[row], row): reason for row, reason in decoded.unreadable.items()},
    )


def number_units(domains: Mapping[str, DecodedDomain]) -> dict[str, Indices]:
    """For each domain, a unit number for each image. Duplicates and groups share a unit."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    pictures = np.concatenate([domain.pictures for domain in domains.values()])
    units = np.unique(pictures, return_inverse=True)[1]
    groups = [name_key(record.group) for domain in domains.values() for record in domain.records]
    if len(grouped := np.flatnonzero(groups)):  # a graph that links each picture to its groups
        nodes = len(units) + np.unique(np.array(groups)[grouped], return_inverse=True)[1]
        links = coo_array((np.ones(len(nodes)), (units[grouped], nodes)), (2 * len(units),) * 2)
        units = connected_components(links, directed=False)[1][units]
    ends = np.cumsum([len(domain.records) for domain in domains.values()])
    return dict(zip(domains, np.split(units, ends[:-1]), strict=True))


def first_occurrences(values: NDArray[np.generic]) -> Indices:
    """The position of each value's first occurrence, in order."""
    return np.sort(np.unique(values, return_index=True)[1])
