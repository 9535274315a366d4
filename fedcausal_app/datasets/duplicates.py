"""Which images of some domains are copies of one picture, and which must stay together."""

from collections.abc import Mapping

import numpy as np

from fedcausal_app.compatibility import FIRST
from fedcausal_app.datasets.decoded import DecodedDomain
from fedcausal_app.datasets.near_duplicates import LookRows, find_near_copies
from fedcausal_app.datasets.types import Indices
from fedcausal_app.names import name_key
from fedcausal_app.settings.schema import DataSettings

Domains = Mapping[str, DecodedDomain]


def number_copies(domains: Domains, settings: DataSettings) -> dict[str, Indices]:
    """For each domain, a number for each image. Exact and near copies share a number."""
    if not domains:
        return {}
    pictures = np.concatenate([domain.pictures for domain in domains.values()])
    _, firsts, numbers = np.unique(pictures, return_index=True, return_inverse=True)
    if settings.near_duplicates and settings.compatibility != FIRST:
        owners = np.repeat(range(len(domains)), [len(one.records) for one in domains.values()])
        rows = np.concatenate([domain.images.rows for domain in domains.values()])
        stores = [domain.looks for domain in domains.values()]
        pairs = find_near_copies(LookRows(stores, owners[firsts], rows[firsts]))
        numbers = _joined(len(firsts), pairs[:, 0], pairs[:, 1])[numbers]
    return _by_domain(numbers, domains)


def number_units(domains: Domains, copies: Mapping[str, Indices]) -> dict[str, Indices]:
    """For each domain, a unit number for each image. Copies and groups share a unit."""
    if not domains:
        return {}
    units = np.concatenate([copies[name] for name in domains])
    groups = [name_key(record.group) for domain in domains.values() for record in domain.records]
    return _by_domain(join_by_group(units, groups), domains)


def join_by_group(pictures: Indices, groups: list[str]) -> Indices:
    """The images' numbers, made the same for all that share a number or a named group."""
    if not len(grouped := np.flatnonzero(groups)):
        return pictures
    # A graph that links each picture to its groups.
    nodes = len(pictures) + np.unique(np.array(groups)[grouped], return_inverse=True)[1]
    return _joined(2 * len(pictures), pictures[grouped], nodes)[pictures]


def _joined(count: int, starts: Indices, ends: Indices) -> Indices:
    """For each node of a graph with these edges, the number of its connected component."""
    if not len(starts):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(starts)), (starts, ends)), (count, count))
    return np.asarray(connected_components(links, directed=False)[1], np.int64)


def _by_domain(values: Indices, domains: Domains) -> dict[str, Indices]:
    ends = np.cumsum([len(domain.records) for domain in domains.values()])
    return dict(zip(domains, np.split(values, ends[:-1]), strict=True))
