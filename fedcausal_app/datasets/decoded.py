"""Decode a domain's images, and number their classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.names import name_key, set_flag, spellings, with_example
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import Scale, spell_window
from fedcausal_app.datasets.cache import decode_all
from fedcausal_app.datasets.classes import IGNORE
from fedcausal_app.datasets.groups import join_by_group, with_patients
from fedcausal_app.datasets.images import Reader
from fedcausal_app.datasets.near_duplicates import Looks
from fedcausal_app.datasets.records import Record, describe
from fedcausal_app.datasets.remarks import Remarks
from fedcausal_app.datasets.snapshot import check_contents
from fedcausal_app.datasets.types import Indices, Split
from fedcausal_app.errors import DataError
from fedcausal_app.settings.schema import DataSettings


@dataclass(frozen=True)
class DecodedDomain:
    """The readable images of one domain. `images`, `records` and `pictures` are in one order."""

    classes: tuple[str, ...]
    images: Split
    records: list[Record]
    pictures: NDArray[np.bytes_]  # a hash of each image's pixels, equal for duplicates
    sizes: NDArray[np.uint32]  # each image's width and height in its file
    looks: Looks  # like the pixels, at `images.rows`
    entry: str  # the name of its file in the cache
    scale: Scale | None  # of its deep images
    skipped: dict[str, str]  # path: why it could not be read
    warnings: list[str]
    notes: list[str]
    faults: list[DataError]  # that stop a new run


def check_readable(
    name: str, readable: int, skipped: dict[str, str], settings: DataSettings
) -> None:
    """Raise `InputError` if more than the share `max-unreadable` of the files was skipped."""
    total, limit = readable + len(skipped), settings.max_unreadable
    if skipped and (len(skipped) > limit * total or not readable):
        path, reason = next(iter(skipped.items()))
        fix = "Repair them"
        if reason == "no such file":
            fix = "Paths start at the label file's folder: set images=FOLDER if they lie elsewhere"
        text = (
            f"{len(skipped):,} of the {total:,} files of {name!r} cannot be used. `fedcausal "
            f"inspect` lists them. {fix}, or raise 'max-unreadable' from {limit:g}."
        )
        raise DataError(
            with_example(text, f"{path} ({reason})"), "Too many of its files cannot be used."
        )


def decode_domain(
    domain: str, records: Sequence[Record], preprocessing: Preprocessing, reader: Reader
) -> DecodedDomain:
    """Decode a domain's images through the cache, and number their classes."""
    decoded = decode_all([record.image for record in records], preprocessing, domain, reader)
    check_contents(records, decoded.contents)
    rows = np.delete(np.arange(len(records)), list(decoded.unreadable))
    remarks = Remarks()
    for row, found in zip(rows.tolist(), decoded.remarks(rows), strict=True):
        remarks.add(describe(records[row], row) if found else "", found)
    warnings = list(remarks.warnings(f"of {domain!r}", preprocessing))
    notes = list(remarks.notes(f"of {domain!r}", preprocessing))
    if decoded.scale:
        window = spell_window(decoded.scale.window)
        notes.append(f"The deep images of {domain!r} are read with window={window}.")
    patients = [one.decode() for one in decoded.table["patient"][rows].tolist()]
    readable, about_patients = with_patients([records[row] for row in rows.tolist()], patients)
    warnings += about_patients
    pictures = np.array(decoded.pictures, dtype=np.bytes_)[rows]
    classes = spellings(record.label for record in readable)
    number = {key: index for index, key in enumerate(classes)}
    labels = np.array([number[name_key(record.label)] for record in readable], np.int64)
    skipped = {describe(records[row], row): reason for row, reason in decoded.unreadable.items()}
    lost = {
        records[row].label: f"{describe(records[row], row)} ({reason})"
        for row, reason in decoded.unreadable.items()
        if name_key(records[row].label) not in classes
    }
    return DecodedDomain(
        tuple(classes.values()),
        Split(decoded.store, rows, labels, units=_units(readable, pictures)),
        readable,
        pictures,
        decoded.table["size"][rows],
        decoded.table["look"],
        decoded.entry,
        decoded.scale,
        skipped,
        warnings,
        notes,
        [lost_class(repr(domain), *pair) for pair in lost.items()],
    )


def lost_class(owner: str, label: str, example: str) -> DataError:
    """The error for a class of which no file can be read."""
    text = (
        f"No file of the class {label!r} at {owner} can be read. Repair or remove them, or leave "
        f"the class out with {set_flag(f'labels.{label}', IGNORE)}."
    )
    return DataError(with_example(text, example), "It has a class of which no file can be read.")


def _units(records: Sequence[Record], pictures: NDArray[np.bytes_]) -> Indices:
    """For each image, the least hash among its patient's pictures. That tells nothing of the id."""
    hashes = np.array([int(picture[:15], 16) for picture in pictures], np.int64)
    numbers = np.unique(hashes, return_inverse=True)[1]
    units = join_by_group(numbers, [name_key(record.group) for record in records])
    least = np.full(2 * len(units), hashes.max(initial=0))
    np.minimum.at(least, units, hashes)
    return least[units]


def first_occurrences(values: NDArray[np.generic]) -> Indices:
    """The position of each value's first occurrence, in order."""
    return np.sort(np.unique(values, return_index=True)[1])
