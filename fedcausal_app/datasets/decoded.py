"""Decode a domain's images, and number their classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.datasets.cache import Decoded, decode_all
from fedcausal_app.datasets.images import Reader
from fedcausal_app.datasets.near_duplicates import Looks
from fedcausal_app.datasets.records import Record, describe
from fedcausal_app.datasets.remarks import Remarks
from fedcausal_app.datasets.snapshot import check_contents
from fedcausal_app.datasets.types import Indices, Split
from fedcausal_app.errors import InputError
from fedcausal_app.names import name_key, spellings
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.seeds import derive_seed
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.windows import Scale, spell_window

DICOM_GROUP = "\0"  # starts a group that is the hash of a patient id, which no message may show


@dataclass(frozen=True)
class DecodedDomain:
    """The readable images of one domain. `images`, `records` and `pictures` are in one order."""

    classes: tuple[str, ...]
    images: Split
    records: list[Record]
    pictures: NDArray[np.bytes_]  # a hash of each image's pixels, equal for duplicates
    sizes: NDArray[np.uint32]  # each image's width and height in its file
    looks: Looks  # like the pixels, at `images.rows`
    scale: Scale | None  # of its deep images
    skipped: dict[str, str]  # path: why it could not be read
    warnings: list[str]
    notes: list[str]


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
        raise InputError(
            f"{len(skipped):,} of the {total:,} files of {name!r} cannot be used, such as {path} "
            f"({reason}). `fedcausal inspect` lists them. {fix}, or raise 'max-unreadable' "
            f"from {limit:g}."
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
    readable = _with_patients([records[row] for row in rows.tolist()], decoded, rows, warnings)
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
        decoded.table["size"][rows],
        decoded.table["look"],
        decoded.scale,
        {describe(records[row], row): reason for row, reason in decoded.unreadable.items()},
        warnings,
        notes,
    )


def _with_patients(
    records: list[Record], decoded: Decoded, rows: Indices, warnings: list[str]
) -> list[Record]:
    """The records, with a DICOM file's patient as its group where it has no other."""
    patients = [one.decode() for one in decoded.table["patient"][rows].tolist()]
    pairs = list(zip(records, patients, strict=True))
    ungrouped = [(record, patient) for record, patient in pairs if patient and not record.group]
    labels = {name_key(record.label) for record, _ in ungrouped}
    if len({patient for _, patient in ungrouped}) == 1 and len(labels) > 1:
        warnings.append(
            f"All DICOM files of {records[0].domain!r} have one patient id, as after anonymising, "
            "so they are split one by one. Give the patients in 'columns.group' or 'layout'."
        )
        return records
    return [
        record._replace(group=DICOM_GROUP + patient) if patient and not record.group else record
        for record, patient in pairs
    ]


def first_occurrences(values: NDArray[np.generic]) -> Indices:
    """The position of each value's first occurrence, in order."""
    return np.sort(np.unique(values, return_index=True)[1])
