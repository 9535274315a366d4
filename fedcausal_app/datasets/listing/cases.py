"""Join the records of a case's images into one record."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import cast

from fedcausal_app.common.names import counted, name_key, with_example
from fedcausal_app.datasets.groups import is_given
from fedcausal_app.datasets.images.stacks import CASE_SUFFIXES, NAMED, count_whole_cases, own_case
from fedcausal_app.datasets.listing.folders import find_images, without_masks
from fedcausal_app.datasets.records import Case, Collection, Record
from fedcausal_app.errors import DataError, InputError
from fedcausal_app.settings.listing import Listing

SERIES = "series"  # for `columns.case`, where no column is called so


def are_cases(files: Sequence[Path], settings: Listing) -> bool:
    """Whether the settings ask for cases, or most of these files can be nothing else."""
    if settings.has_cases or settings.task != "auto":
        return settings.has_cases
    return 2 * count_whole_cases(files) > len(files)


def find_images_or_cases(root: Path, ignored: dict[str, str], settings: Listing) -> list[Path]:
    """`find_images`, with volumes, slides and feature files only if the data is of cases."""
    passed_over: dict[str, str] = {}
    files = list(find_images(root, passed_over, with_cases=True))
    has_case_files = any(file.name.lower().endswith(CASE_SUFFIXES) for file in files)
    if has_case_files and not are_cases(without_masks(files), settings):
        return list(find_images(root, ignored))
    ignored |= passed_over
    return files


def gather_cases(collection: Collection, depth: int) -> None:
    """Replace the records with one for each case.

    A record that names no case has that of its file: the file itself if it holds many images, or
    its DICOM series. Failing that, it is its folder. `depth` is the setting `case-depth`.
    """
    members: defaultdict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in collection.records:
        members[name_key(record.domain), record.case or _case_of(record, depth)].append(record)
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


def _case_of(record: Record, depth: int) -> str:
    if depth == NAMED:
        raise InputError(
            "The files do not show which of them make a case, as this model's did not. Give a "
            "table with a column 'case', or name the folders' level, as in layout=class/case. If "
            "each volume, slide, series or folder is one case, set case-depth=0."
        )
    path = cast(Path, record.image)
    folders = [*path.absolute().parents][: depth or 1]
    roles = {*map(name_key, (record.label, record.domain, record.part))} if record.label else ()
    inner = list(takewhile(lambda folder: name_key(folder.name) not in roles, folders))
    folder = path.parents[min(len(inner), len(path.parents)) - 1] if inner else None
    if depth and folder:
        return str(folder)
    return own_case(path) or str(folder or path)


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
