"""A label file: a table with a row for each image, labelled by one column or by several."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from fedcausal_app.common.names import counted, name_key, set_flag, with_example
from fedcausal_app.datasets.groups import Groups
from fedcausal_app.datasets.listing import tables
from fedcausal_app.datasets.listing.columns import ColumnRoles, key_of, read_roles, unmarked
from fedcausal_app.datasets.listing.locator import Locator
from fedcausal_app.datasets.records import Collection, Record, check_distinct, part_of
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.settings.schema import DataSettings

_UNCERTAIN = "its finding is uncertain"
_PATIENT_FOLDER = re.compile(r"(?:^|[/\\])((?:patient|subject)[_-]?\d+)[/\\]", re.IGNORECASE)


def read_label_file(path: Path, settings: DataSettings) -> Collection:
    """List the images of a label file. Rows without a path or a label are skipped."""
    roles = read_roles(path, settings)
    labels, notes = _read_labels(roles, settings), [roles.describe()]
    texts, sites, parts, groups = (_cells(roles, r) for r in ("path", "site", "split", "group"))
    if not any(groups) and not settings.columns.group:
        groups = _patients_in(texts, notes)
    files = Locator(path, settings.images).locate(texts, notes)
    ignored = dict.fromkeys(roles.ignored, "a column without a role")
    notes += roles.table.notes
    collection = Collection([], {}, roles.warnings, notes, roles.by_role(), ignored)
    seen: dict[Path, tuple[int, Record]] = {}
    rows = zip(roles.table.rows, texts, labels, sites, parts, groups, strict=True)
    for (line, _), text, label, *others in rows:
        if not text:
            collection.skipped[f"{path}, line {line}"] = "no path"
            continue
        image = files[text]
        if not label.name:
            left_out = collection.ignored if label.why_not == _UNCERTAIN else collection.skipped
            left_out[str(image)] = label.why_not
            continue
        record = Record(image, label.name, *others)
        if record.part and not part_of(record.part):
            raise InputError(
                f"{path}, line {line}: unknown split {record.part!r}. "
                "Write train, validation or test, or set columns.split=none."
            )
        first_line, first = seen.setdefault(image, (line, record))
        if first is not record and [*map(name_key, first[1:])] != [*map(name_key, record[1:])]:
            raise InputError(
                f"{path}: lines {first_line} and {line} disagree about {text}. Remove one."
            )
    # By path, so that sorting the sheet changes no result.
    records = [seen[image][1] for image in sorted(seen)]
    _check(records, path)
    group_of = Groups(records, settings).key
    part_of_group = {group_of(r): r.part for r in records if r.part and r.group}
    for record in records:
        part = record.part or part_of_group.get(group_of(record), "")
        collection.records.append(record._replace(domain=record.domain or "images", part=part))
    return collection


def list_files(path: Path, settings: DataSettings, notes: list[str]) -> list[Path]:
    """The files that a table names, in its order, whether or not it labels them."""
    roles = read_roles(path, settings, needs_labels=False)
    column = roles.by_role()["path"]
    notes += [f"The column {column!r} of {path} names the images.", *roles.warnings]
    return list(Locator(path, settings.images).locate(_cells(roles, "path"), notes).values())


def _cells(roles: ColumnRoles, role: str) -> list[str]:
    return ["" if tables.is_blank(cell) else cell for cell in roles.cells(role)]


def _patients_in(texts: list[str], notes: list[str]) -> list[str]:
    """The patient that each path names, as `train/patient0007/study1/view1.jpg` does."""
    patients = [match[1] if (match := _PATIENT_FOLDER.search(text)) else "" for text in texts]
    if len(set(patients) - {""}) < 2:
        return [""] * len(texts)
    text = "The paths' folders give the groups. columns.group=none turns that off."
    notes.append(with_example(text, repr(max(patients))))
    return patients


def _check(records: list[Record], where: Path) -> None:
    if not records:
        raise InputError(f"{where} lists no labelled image. Add a row for each.")
    nameless = [record for record in records if not record.domain]
    if 0 < len(nameless) < len(records):
        raise InputError(f"{where}: {nameless[0].image} has no site, though others do. Fill it in.")
    # Unlike `Cat` and `cat`, `A` and `a` may well be two classes.
    letters = {r.label for r in records if len(r.label) == 1 and r.label.isalpha()}
    check_distinct(letters, str(where))
    sides: dict[str, str] = {}
    for record in records:
        side = part_of(record.part)
        if not (record.group and side):
            continue
        if (other := sides.setdefault(name_key(record.group), side)) != side:
            raise InputError(
                f"{where}: group {record.group!r} is in both {other} and {side}. Put it in one, "
                "or remove the split column."
            )


class _Label(NamedTuple):
    """A row's class, or else why it has none."""

    name: str
    why_not: str = ""


def _read_labels(roles: ColumnRoles, settings: DataSettings) -> list[_Label]:
    """Each row's label. Warnings are added to those of `roles`."""
    names, lines = roles.columns["label"], [line for line, _ in roles.table.rows]
    for name in names:
        if settings.finding and key_of(name) == key_of(settings.finding):
            return _from_flags(roles, name, settings)
    if len(names) > 1:
        return _from_one_hot(roles, names)
    column = roles.cells("label")
    if all(map(tables.is_flag, values := set(column))) and any(map(tables.is_uncertain, values)):
        roles.warnings.append(
            f"The column {names[0]!r} has -1 as a class. If that means uncertain, and a blank "
            f"means absent, use {set_flag('finding', names[0])}"
        )
    return [
        _Label("", _no_label(cell, line)) if tables.is_blank(cell) else _Label(cell)
        for line, cell in zip(lines, column, strict=True)
    ]


def _no_label(cell: str, line: int) -> str:
    rename = f": {cell!r} counts as blank, so rename it if it is a class" if cell else ""
    return f"no label in line {line}{rename}"


def _flags_of(roles: ColumnRoles, name: str) -> list[str]:
    column = roles.table.column(name)
    if strays := {cell for cell in set(column) if not tables.is_flag(cell)}:
        row = next(row for row, cell in enumerate(column) if cell in strays)
        raise InputError(
            f"{roles.table.path}, line {roles.table.rows[row][0]}: the column {name!r} holds "
            f"{column[row]!r}. Write 1, 0, -1 or nothing, or name it alone in 'columns.label'."
        )
    return column


def _from_flags(roles: ColumnRoles, name: str, settings: DataSettings) -> list[_Label]:
    column, finding = _flags_of(roles, name), unmarked(name)
    present, absent = _Label(finding), _Label(_absence(finding))
    unsure = {"skip": _Label("", _UNCERTAIN), "positive": present, "negative": absent}
    meanings = {cell: present if tables.is_one(cell) else absent for cell in set(column)}
    meanings |= dict.fromkeys(filter(tables.is_uncertain, meanings), unsure[settings.uncertain])
    if count := sum(map(tables.is_blank, column)):
        roles.table.notes.append(f"{finding!r} counts as absent in {counted(count, 'blank cell')}.")
    if settings.uncertain == "skip" and (count := sum(map(tables.is_uncertain, column))):
        roles.warnings.append(
            f"Left out: {counted(count, 'row')} with -1 for {finding!r}. "
            "uncertain=positive or uncertain=negative keeps them."
        )
    return [meanings[cell] for cell in column]


def _from_one_hot(roles: ColumnRoles, names: list[str]) -> list[_Label]:
    """Several ones give a combined label, of which `pick_finding` or a warning takes care."""
    findings: list[list[str]] = [[] for _ in roles.table.rows]
    for name in names:
        column = _flags_of(roles, name)
        ones = set(filter(tables.is_one, set(column)))
        if any(map(tables.is_uncertain, set(column))):
            raise InputError(
                f"The column {name!r} of {roles.table.path} has -1, so it is not one-hot. Pick one "
                f"finding against the rest: {set_flag('finding', name)}"
            )
        for row, cell in enumerate(column):
            if cell in ones and name_key(name) != "unlabeled":  # Roboflow's column for no class
                findings[row].append(name)
    return [
        _Label("|".join(present), "" if present else _no_label("", line))
        for (line, _), present in zip(roles.table.rows, findings, strict=True)
    ]


def pick_finding(collection: Collection, finding: str) -> None:
    """Relabel the records as having this finding or not."""
    labels = {record.label for record in collection.records}
    parts = {label: [label, *tables.findings_in(label)] for label in labels}
    spelt = {name_key(part): part for label in sorted(labels) for part in parts[label]}
    if not {name_key(finding), name_key(_absence(finding))} & spelt.keys():
        known = sorted({part for label in labels for part in tables.findings_in(label)})
        raise unknown("finding", finding, known[:200])
    name = spelt.get(name_key(finding), finding)
    positive = {label for label in labels if name_key(name) in map(name_key, parts[label])}
    collection.records = [
        record._replace(label=name if record.label in positive else _absence(name))
        for record in collection.records
    ]
    collection.notes.append(f"The classes are {name!r} and {_absence(name)!r}.")


def describe_combined(collection: Collection) -> list[str]:
    """A warning, if some labels list several findings."""
    counts = Counter(record.label for record in collection.records)
    if not (combined := tables.combined_labels(counts)):
        return []
    total, example = sum(counts[label] for label in combined), tables.findings_in(combined[0])[0]
    return [
        f"There are several findings, such as {combined[0]!r}, in {counted(total, 'image')}. An "
        "image has one label, so each combination becomes a class of its own. To pick one finding "
        f"against the rest: {set_flag('finding', example)}"
    ]


def _absence(finding: str) -> str:
    return f"no {finding}"
