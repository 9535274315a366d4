"""Which images are copies of one picture, and which test images leak from the sources."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from fedcausal_app.common.names import counted, with_example
from fedcausal_app.datasets.cache.images import DecodedDomain
from fedcausal_app.datasets.groups import Groups, components, join_by_group
from fedcausal_app.datasets.images.near_duplicates import number_near_copies
from fedcausal_app.datasets.records import describe
from fedcausal_app.datasets.types import Indices, Split
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

Domains = Mapping[str, DecodedDomain]


def number_copies(domains: Domains, settings: DataSettings) -> dict[str, Indices]:
    """For each domain, a number for each image. Exact and near copies share a number."""
    if not domains:
        return {}
    pictures = np.concatenate([domain.pictures for domain in domains.values()])
    _, firsts, numbers = np.unique(pictures, return_index=True, return_inverse=True)
    if settings.near_duplicates:
        owners = np.repeat(range(len(domains)), [len(d.records) for d in domains.values()])
        rows = np.concatenate([domain.images.rows for domain in domains.values()])
        stores = [domain.cached.table["look"] for domain in domains.values()]
        numbers = number_near_copies(stores, owners[firsts], rows[firsts])[numbers]
    if any(domain.images.cases is not None for domain in domains.values()):
        cases = [case for d in domains.values() for case in cast(Any, d.images.cases)]
        numbers = _number_like_cases([set(case.content.split()) for case in cases])
    return _by_domain(numbers, domains)


def _number_like_cases(files: Sequence[set[str]]) -> Indices:
    """Two cases are copies if over half of one's files are in the other.

    Fewer must not tie them, since unrelated cases can have the same blank slice.
    """
    from scipy.sparse import csr_array

    sizes = np.array([len(hashes) for hashes in files])
    columns = np.unique([digest for hashes in files for digest in hashes], return_inverse=True)[1]
    holds = csr_array((np.ones(len(columns)), (np.repeat(range(len(files)), sizes), columns)))
    shared = (holds @ holds.T).tocoo()
    is_copy = 2 * shared.data > sizes[shared.row]
    return components(len(files), shared.row[is_copy], shared.col[is_copy])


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


def mark_leaks(
    site: str,
    domains: Domains,
    used: Mapping[str, list[int]],
    test: tuple[str, Indices],
    patients: Groups,
    settings: DataSettings,
) -> tuple[Split, Indices, list[str]]:
    """A test's images, the positions of those that a source has too, and a warning of them.

    `used` are the positions that train or validate in each domain, and `test` a domain and those
    that are tested in it.
    """
    copies = number_copies(domains, settings)
    seen = {int(copies[name][row]): (name, row) for name, rows in used.items() for row in rows}
    groups = {patients.key(domains[name].records[row]) for name in used for row in used[name]}
    groups.discard("")
    domain, tested = test
    records = domains[domain].records
    is_copy = np.isin(copies[domain][tested], list(seen))
    is_seen = is_copy | np.array([patients.key(records[row]) in groups for row in tested], bool)
    if is_seen.all():
        raise InputError(f"No image is left to test {site!r} on. Add images that no source has.")
    images, warnings = domains[domain].images.take(tested), []
    if is_seen.any():
        how = "also appear in" if is_copy[is_seen].all() else "share pixels or a group with"
        leak = f"{is_seen.sum():,} of the {len(tested):,} images of {site!r} {how} a source"
        warnings = [f"{leak}, and are left out of its scores."]
        images = replace(images, novel=~is_seen)
        if settings.duplicates == "drop":
            images = images.without_copies()
    if is_copy.any():
        row = int(tested[is_copy][0])
        source, other = seen[int(copies[domain][row])]
        original = describe(domains[source].records[other], other)
        example = f"{describe(records[row], row)} is a copy of {original}"
        warnings[0] = with_example(warnings[0], example)
    return images, tested[is_seen], warnings


def describe_near_copies(domain: DecodedDomain, copies: Indices) -> Iterator[str]:
    """A note, if some of a source's images are near copies of others of its own."""
    _, firsts, numbers = np.unique(copies, return_index=True, return_inverse=True)
    originals = firsts[numbers]
    if len(near := np.flatnonzero(domain.pictures != domain.pictures[originals])):
        copy, original = (
            describe(domain.records[row], row) for row in (near[0], originals[near[0]])
        )
        text = (
            f"{domain.records[0].domain!r} has {counted(len(near), 'near copy', 'near copies')}. "
            "Each stays on its original's side of the split."
        )
        yield with_example(text, f"{copy} of {original}")
