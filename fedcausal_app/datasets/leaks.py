"""Find the test images that training has seen, as a copy or through their patient."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from fedcausal_app.datasets.decoded import DecodedDomain
from fedcausal_app.datasets.duplicates import Domains, number_copies
from fedcausal_app.datasets.records import describe
from fedcausal_app.datasets.types import Indices, Split
from fedcausal_app.errors import InputError
from fedcausal_app.names import name_key
from fedcausal_app.settings.schema import DataSettings


def hold_apart(
    site: str,
    domains: Domains,
    used: Mapping[str, list[int]],
    test: tuple[str, Indices],
    settings: DataSettings,
) -> tuple[Split, list[str]]:
    """A test's images, with those that a source has too marked or dropped, and a warning if so.

    `used` are the positions that train or validate in each domain, and `test` a domain and those
    that are tested in it.
    """
    copies = number_copies(domains, settings)
    seen = {int(copies[name][row]): (name, row) for name, rows in used.items() for row in rows}
    groups = {name_key(domains[name].records[row].group) for name in used for row in used[name]}
    groups.discard("")
    domain, tested = test
    records = domains[domain].records
    is_copy = np.isin(copies[domain][tested], list(seen))
    is_seen = is_copy | np.array([name_key(records[row].group) in groups for row in tested], bool)
    images, warnings = domains[domain].images.take(tested), []
    if is_seen.any():
        how = "also stand in" if is_copy[is_seen].all() else "share pixels or a group with"
        leak = f"{is_seen.sum():,} of the {len(tested):,} images of {site!r} {how} a source"
        if settings.duplicates == "drop":
            images = images.take(np.flatnonzero(~is_seen))
            warnings = [f"{leak}: left out."]
        else:
            images = replace(images, novel=~is_seen)
            warnings = [f"{leak}, which flatters its score. duplicates=drop leaves them out."]
    if is_copy.any():
        row = int(tested[is_copy][0])
        source, other = seen[int(copies[domain][row])]
        original = describe(domains[source].records[other], other)
        warnings[0] += f" For example, {describe(records[row], row)} is a copy of {original}."
    if not len(images):
        raise InputError(f"No image is left to test {site!r} on. Add images that no source has.")
    return images, warnings


def describe_near_copies(domain: DecodedDomain, copies: Indices) -> Iterator[str]:
    """A note, if some of a source's images are near copies of others of its own."""
    _, firsts, numbers = np.unique(copies, return_index=True, return_inverse=True)
    originals = firsts[numbers]
    if len(near := np.flatnonzero(domain.pictures != domain.pictures[originals])):
        one, other = (describe(domain.records[row], row) for row in (near[0], originals[near[0]]))
        yield (
            f"{len(near):,} image(s) of {domain.records[0].domain!r} are near copies, such as "
            f"{one} of {other}. Each stays on its original's side of the split."
        )
