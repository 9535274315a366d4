"""Which images belong to one patient, or are copies of one picture."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations

import numpy as np

from fedcausal_app.common.names import name_key
from fedcausal_app.datasets.records import Record
from fedcausal_app.datasets.types import Indices
from fedcausal_app.settings.schema import DataSettings

DICOM_GROUP = "\0"  # starts a group that is the hash of a patient id, which no message may show
_NUMBERED = "#"  # starts such a hash if the id is a serial number
_SERIAL_NUMBER = re.compile(r"\D*0*\d{1,4}\D?|[a-z]")


def hash_of_patient(patient_id: str) -> str:
    """16 characters that stand for a DICOM file's patient id."""
    mark = _NUMBERED if _SERIAL_NUMBER.fullmatch(name_key(patient_id)) else "="
    return mark + hashlib.sha256(patient_id.encode()).hexdigest()[:15]


def with_patients(records: list[Record], patients: list[str]) -> tuple[list[Record], list[str]]:
    """The records, with a DICOM file's patient as its group where it has no other, and warnings."""
    ungrouped = {row: key for row, key in enumerate(patients) if key and not records[row].group}
    labels = {name_key(records[row].label) for row in ungrouped}
    if len(set(ungrouped.values())) == 1 and len(labels) > 1:
        return records, [
            f"All DICOM files of {records[0].domain!r} have one patient id, as after anonymising, "
            "so each counts as a patient. Give the patients in 'columns.group' or 'layout'."
        ]
    return [
        record._replace(group=DICOM_GROUP + ungrouped[row]) if row in ungrouped else record
        for row, record in enumerate(records)
    ], []


class Groups:
    """Tells which of some records are of one group.

    Sites that each number their patients from 1 have most numbers in common, and then no patient.
    """

    def __init__(self, records: Iterable[Record], settings: DataSettings) -> None:
        ids: defaultdict[str, set[str]] = defaultdict(set)
        for record in records:
            if record.group:
                ids[name_key(record.domain)].add(name_key(record.group))
        self.are_numbered_apart = not settings.shared_patient_numbers and any(
            2 * sum(map(_is_serial, a & b)) >= min(len(a), len(b))
            for a, b in combinations(ids.values(), 2)
        )

    def key(self, record: Record) -> str:
        """What the records of one group share. It is empty for a record without a group."""
        key = name_key(record.group)
        is_local = self.are_numbered_apart and _is_serial(key)
        return f"{name_key(record.domain)}\n{key}" if is_local else key

    def notes(self) -> list[str]:
        """How the ids were understood, if that could be in doubt."""
        note = (
            "Several sites use the same patient numbers, which are taken as different patients. "
            "If they are the same, set shared-patient-numbers=true."
        )
        return [note] if self.are_numbered_apart else []


def _is_serial(key: str) -> bool:
    return bool(key.startswith(DICOM_GROUP + _NUMBERED) or _SERIAL_NUMBER.fullmatch(key))


def join_by_group(pictures: Indices, groups: list[str]) -> Indices:
    """The images' numbers, made the same for all that share a number or a named group."""
    if not len(grouped := np.flatnonzero([bool(group) for group in groups])):
        return pictures
    # A graph that links each picture to its groups.
    numbers: dict[str, int] = {}
    nodes = [len(pictures) + numbers.setdefault(groups[row], len(numbers)) for row in grouped]
    return components(2 * len(pictures), pictures[grouped], np.array(nodes))[pictures]


def components(count: int, starts: Indices, ends: Indices) -> Indices:
    """For each node of a graph with these edges, the number of its connected component."""
    if not len(starts):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(starts)), (starts, ends)), (count, count))
    return np.asarray(connected_components(links, directed=False)[1], np.int64)
