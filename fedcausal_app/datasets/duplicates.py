"""Which images of some domains are copies of one picture, and which must stay together."""

from collections.abc import Mapping

import numpy as np

from fedcausal_app.datasets.decoded import DecodedDomain
from fedcausal_app.datasets.groups import Groups, components, join_by_group
from fedcausal_app.datasets.near_duplicates import LookRows, find_near_copies
from fedcausal_app.datasets.types import Indices
from fedcausal_app.settings.schema import DataSettings

Domains = Mapping[str, DecodedDomain]


def number_copies(domains: Domains, settings: DataSettings) -> dict[str, Indices]:
    """For each domain, a number for each image. Exact and near copies share a number."""
    if not domains:
        return {}
    pictures = np.concatenate([domain.pictures for domain in domains.values()])
    _, firsts, numbers = np.unique(pictures, return_index=True, return_inverse=True)
    if settings.near_duplicates:
        owners = np.repeat(range(len(domains)), [len(one.records) for one in domains.values()])
        rows = np.concatenate([domain.images.rows for domain in domains.values()])
        stores = [domain.looks for domain in domains.values()]
        pairs = find_near_copies(LookRows(stores, owners[firsts], rows[firsts]))
        numbers = components(len(firsts), pairs[:, 0], pairs[:, 1])[numbers]
    return _by_domain(numbers, domains)


def number_units(
    domains: Domains, copies: Mapping[str, Indices], settings: DataSettings
) -> dict[str, Indices]:
    """For each domain, a unit number for each image. Copies and groups share a unit."""
    if not domains:
        return {}
    units = np.concatenate([copies[name] for name in domains])
    records = [record for domain in domains.values() for record in domain.records]
    groups = list(map(Groups(records, settings).key, records))
    return _by_domain(join_by_group(units, groups), domains)


def _by_domain(values: Indices, domains: Domains) -> dict[str, Indices]:
    ends = np.cumsum([len(domain.records) for domain in domains.values()])
    return dict(zip(domains, np.split(values, ends[:-1]), strict=True))
