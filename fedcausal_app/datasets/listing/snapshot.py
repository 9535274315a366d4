"""Check that every run of a comparison reads the data that the comparison began with."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedcausal_app.common.events import assigned
from fedcausal_app.common.names import name_key
from fedcausal_app.common.seeds import derive_seed
from fedcausal_app.datasets.groups import is_given
from fedcausal_app.datasets.images.reader import content_hash
from fedcausal_app.datasets.records import Collection, Record, files_of
from fedcausal_app.datasets.types import Indices
from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import json_sha256

_CHANGED = (
    "The images changed while the comparison ran, so this run would not belong with the others. "
    "Repeat the command once they are as you want them."
)


@dataclass(frozen=True)
class Snapshot:
    """Hashes of some domains of a collection, as they were at one moment."""

    domains: tuple[str, ...]  # empty for all
    fingerprint: str  # of every image's content, label, domain, part and group
    listing: str  # the same, with a file's path in place of its content
    images: Indices  # a hash of those five for each image

    @classmethod
    def of(cls, collection: Collection, domains: tuple[str, ...]) -> Self:
        """Take a snapshot of these domains, or of all if none is named. It reads every file."""
        records = _in_domains(collection, domains)
        hashes = [content_hash(record.image) for record in records]
        rows = _rows(hashes, records)
        return cls(domains, json_sha256(rows), _listing(records), _numbers(rows))


_held: ContextVar[Snapshot | None] = ContextVar("snapshot", default=None)


def holding_to(snapshot: Snapshot | None) -> AbstractContextManager[None]:
    """Within the block, reading other data than the snapshot's raises `InputError`."""
    return assigned(_held, snapshot)


def is_held() -> bool:
    """Whether `holding_to` has set a snapshot."""
    return _held.get() is not None


def check_listing(collection: Collection) -> None:
    """Raise `InputError` if the files or labels differ from the current snapshot's, if any."""
    snapshot = _held.get()
    if snapshot and _listing(_in_domains(collection, snapshot.domains)) != snapshot.listing:
        raise InputError(_CHANGED)


def check_contents(records: Sequence[Record], hashes: Sequence[str]) -> None:
    """Raise `InputError` if the decoded files' `hashes` are not in the current snapshot, if any."""
    snapshot = _held.get()
    if snapshot and not np.isin(_numbers(_rows(hashes, records)), snapshot.images).all():
        raise InputError(_CHANGED)


def _in_domains(collection: Collection, domains: Iterable[str]) -> list[Record]:
    wanted = set(map(name_key, domains))
    everything = [record for records in collection.by_domain().values() for record in records]
    return [record for record in everything if not wanted or name_key(record.domain) in wanted]


def _rows(images: Sequence[str], records: Sequence[Record]) -> list[tuple[str, ...]]:
    """The records, with a text in place of each image, and only the groups that the user gave."""
    return [
        (image, r.label, r.domain, r.part, r.group if is_given(r) else "", *map(repr, r.findings))
        for image, r in zip(images, records, strict=True)
    ]


def _listing(records: Sequence[Record]) -> str:
    names = ["\n".join(map(str, files_of(r.image))) or content_hash(r.image) for r in records]
    return json_sha256(_rows(names, records))


def _numbers(rows: Sequence[tuple[str, ...]]) -> Indices:
    return np.array([derive_seed(0, *row) for row in rows], np.int64)
