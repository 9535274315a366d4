"""Join the records of a case's images into one record."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from fedcausal_app.common.names import counted, name_key, with_example
from fedcausal_app.datasets.groups import is_given
from fedcausal_app.datasets.images.stacks import is_whole_case, own_case
from fedcausal_app.datasets.records import Case, Collection, Record
from fedcausal_app.errors import DataError
from fedcausal_app.settings.schema import Listing

SERIES = "series"  # for `columns.case`, where no column is called so
_PROBES = 5


def are_cases(files: Sequence[Path], settings: Listing) -> bool:
    """Whether the settings ask for cases, or most of these files can be nothing else."""
    if settings.has_cases or settings.task != "auto":
        return settings.has_cases
    some = files[:: len(files) // _PROBES + 1]
    return 2 * sum(map(is_whole_case, some)) > len(some)


def gather_cases(collection: Collection) -> None:
    """Replace the records with one for each case.

    A record that names no case has that of its file: the file itself if it holds many images, or
    its DICOM series. Failing that, it is its folder.
    """
    members: defaultdict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in collection.records:
        members[name_key(record.domain), record.case or _case_of(record)].append(record)
    folders = Counter(_folder_of(records) for records in members.values())
    collection.records = []
    for (_, key), records in members.items():
        files = tuple(sorted({cast(Path, record.image) for record in records}))
        name = key
        if not (records[0].case or os.path.lexists(key)):  # a series, whose id no message shows
            name = folder if folders[folder := _folder_of(records)] == 1 else str(files[0])
        case = Case(name, files)
        _check_agree(case, records)
        group = records[0].group if is_given(records[0]) else ""
        collection.records.append(records[0]._replace(image=case, group=group, case=""))
        for cells in collection.unused_cells.values():
            cells[case] = cells.get(records[0].image, "")
    sizes = [len(records) for records in members.values()]
    span = " to ".join(dict.fromkeys(f"{size:,}" for size in (min(sizes), max(sizes))))
    collection.notes.append(
        f"The files make {counted(len(sizes), 'case')}, of {span} each. All counts are of cases."
    )


def _folder_of(records: Sequence[Record]) -> str:
    return str(cast(Path, records[0].image).parent)


def _case_of(record: Record) -> str:
    path = cast(Path, record.image)
    roles = map(name_key, (record.label, record.domain, record.part))
    is_loose = record.label and name_key(path.parent.name) in roles
    return own_case(path) or str(path if is_loose else path.parent)


def _check_agree(case: Case, records: Sequence[Record]) -> None:
    aspects: dict[str, set[object]] = {
        "labels": {(name_key(record.label), record.findings) for record in records},
        "splits": {name_key(record.part) for record in records},
        "patients": {name_key(record.group) for record in records if is_given(record)},
    }
    for aspect, values in aspects.items():
        if len(values) > 1:
            text = (
                f"The images of a case have different {aspect}. Give each row its case's, or name "
                "the right column in 'columns.case'."
            )
            raise DataError(with_example(text, case.name), f"A case has different {aspect}.")
