"""Which images belong to one patient, or are copies of one picture."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from fedcausal_app.common.names import name_key
from fedcausal_app.datasets.records import Record
from fedcausal_app.datasets.types import Indices
from fedcausal_app.settings.schema import DataSettings

# A group that the user did not name starts with one of these marks.
DICOM_GROUP = "\0"  # the hash of a tag, which no message may show
FOUND = "\1"  # a name or a cell that says whose the images are, such as `patient007`
LOCAL = "\2"  # one that only ties images together, and means nothing at another site
_NUMBERED = "#"  # starts a hash if the id is a serial number
_SERIAL_NUMBER = re.compile(r"\D*0*\d{1,4}\D?|[a-z]")
_NO_ID = re.compile(r"0*|anon[a-z]*|none|n/?a|unknown|removed|de-?identified|xx+")
_DICOM_IDS = ("patient", "study", "series")
_MOST_STUDIES = 10  # of a patient who has over half of a site's files


def is_placeholder(text: str) -> bool:
    """Whether it stands where an id was removed, or never known."""
    return bool(_NO_ID.fullmatch(name_key(text)))


def hash_of_id(text: str) -> str:
    """16 characters that stand for a DICOM file's id. None stand for a blank or a placeholder."""
    if is_placeholder(text):
        return ""
    mark = _NUMBERED if _SERIAL_NUMBER.fullmatch(name_key(text)) else "="
    return mark + hashlib.sha256(text.strip().encode()).hexdigest()[:15]


def with_dicom_groups(
    records: list[Record], ids: Sequence[Sequence[str]]
) -> tuple[list[Record], list[str], list[str]]:
    """The records, grouped also by each DICOM file's patient, or else its study, or its series.

    Notes and warnings on that follow them.
    """
    rows = [row for row, record in enumerate(records) if any(ids[row]) and not is_given(record)]
    keys, used = [""] * len(records), []
    for place, kind in enumerate(_DICOM_IDS):
        members = defaultdict(list)
        for row in rows:
            if not keys[row] and ids[row][place]:
                members[ids[row][place]].append(row)
        for key, its_rows in members.items():
            labels = {name_key(records[row].label) for row in its_rows}
            studies = {ids[row][1] for row in its_rows}
            is_mixed = len(labels) > 1 or len(studies) > _MOST_STUDIES
            if is_mixed and 2 * len(its_rows) > len(rows):  # anonymising gave everyone one id
                continue
            used.append(kind)
            for row in its_rows:
                keys[row] = DICOM_GROUP + key
    where = f"The DICOM files of {records[0].domain!r}" if rows else ""
    if not used:
        text = (
            f"{where} have one patient id, as after anonymising, so each counts as a patient. "
            "If that is wrong, set 'group-pattern' or 'columns.group'."
        )
        return records, [], [text] if any(not records[row].group for row in rows) else []
    groups = joined(keys, [record.group for record in records])
    grouped = [record._replace(group=group) for record, group in zip(records, groups, strict=True)]
    return grouped, [f"{where} are grouped by their {' or else '.join(dict.fromkeys(used))}."], []


def is_given(record: Record) -> bool:
    """Whether the record has a group from the user: a column, a layout or a pattern."""
    return bool(record.group) and record.group[0] not in (DICOM_GROUP, FOUND, LOCAL)


def joined(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """Groups that keep together all that either list does. A name from `first` is preferred."""
    if not (any(first) and any(second)):
        return list(first if any(first) else second)
    units = join_by_group(join_by_group(np.arange(len(first)), first), second).tolist()
    names: dict[int, str] = {}
    for keys in (second, first):
        names |= dict(sorted({(u, k) for u, k in zip(units, keys, strict=True) if k}, reverse=True))
    return [names.get(unit, "") for unit in units]


class Groups:
    """Tells which of some records are of one group.

    Sites that each number their patients from 1 have most numbers in common, and then no patient.
    """

    def __init__(self, records: Iterable[Record], settings: DataSettings) -> None:
        ids: defaultdict[str, set[str]] = defaultdict(set)
        for record in records:
            if record.group and not record.group.startswith(LOCAL):
                ids[name_key(record.domain)].add(name_key(record.group.removeprefix(FOUND)))
        self.are_numbered_apart = not settings.shared_patient_numbers and any(
            2 * sum(map(_is_serial, a & b)) >= min(len(a), len(b))
            for a, b in combinations(ids.values(), 2)
        )

    def key(self, record: Record) -> str:
        """What the records of one group share. It is empty for a record without a group."""
        key = name_key(record.group.removeprefix(FOUND))
        is_local = key.startswith(LOCAL) or (self.are_numbered_apart and _is_serial(key))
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


def join_by_group(pictures: Indices, groups: Sequence[str]) -> Indices:
    """The images' numbers, made the same for all that share a number or a named group."""
    if not len(grouped := np.flatnonzero([bool(group) for group in groups])):
        return pictures
    # A graph that links each picture to its groups.
    numbers: dict[str, int] = {}
    nodes = [
        len(pictures) + numbers.setdefault(groups[row], len(numbers)) for row in grouped.tolist()
    ]
    return components(2 * len(pictures), pictures[grouped], np.array(nodes))[pictures]


def components(count: int, starts: Indices, ends: Indices) -> Indices:
    """For each node of a graph with these edges, the number of its connected component."""
    if not len(starts):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(starts)), (starts, ends)), (count, count))
    return np.asarray(connected_components(links, directed=False)[1], np.int64)
