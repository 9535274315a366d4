"""The class that a row's cells give: a word, a one-hot code, or one finding against the rest."""

import re
from collections import Counter
from typing import NamedTuple

from fedcausal_app.common.names import counted, name_key, set_flag, some_of
from fedcausal_app.datasets.listing import tables
from fedcausal_app.datasets.listing.columns import ColumnRoles, key_of, unmarked
from fedcausal_app.datasets.records import Collection, Findings
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.settings.schema import DataSettings

UNCERTAIN = "its finding is uncertain"
BLANK = "no label"  # starts the reason for which such a row is skipped


class Label(NamedTuple):
    """A row's class, or else why it has none."""

    name: str
    why_not: str = ""
    findings: Findings = ()  # as in a `Record`


def read_labels(roles: ColumnRoles, names: list[str], settings: DataSettings) -> list[Label]:
    """Each row's label, from the columns `names`. Warnings are added to those of `roles`."""
    lines = [line for line, _ in roles.table.rows]
    for name in names:
        if settings.finding and key_of(name) == key_of(settings.finding):
            return _from_flags(roles, name, settings)
    if len(names) > 1:
        return _from_one_hot(roles, names)
    column = roles.table.column(names[0])
    if not settings.finding:  # whose cells may have a line for each
        roles.cells(names[0])
    if all(map(tables.is_flag, values := set(column))) and any(map(tables.is_uncertain, values)):
        roles.warnings.append(
            f"The column {names[0]!r} has -1 as a class. If that means uncertain, and a blank "
            f"means absent, use {set_flag('finding', names[0])}"
        )
    return [
        Label("", _no_label(cell, line)) if tables.is_blank(cell) else Label(cell)
        for line, cell in zip(lines, column, strict=True)
    ]


def _no_label(cell: str, line: int) -> str:
    rename = f": {cell!r} counts as blank, so rename it if it is a class" if cell else ""
    return f"{BLANK} in line {line}{rename}"


def flags_of(roles: ColumnRoles, name: str) -> list[str]:
    """The cells of a column of 1, 0, -1 and blanks. Any other is an error."""
    column = roles.table.column(name)
    if strays := {cell for cell in set(column) if not tables.is_flag(cell)}:
        row = next(row for row, cell in enumerate(column) if cell in strays)
        raise InputError(
            f"{roles.table.path}, line {roles.table.rows[row][0]}: the column {name!r} holds "
            f"{column[row]!r}. Write 1, 0, -1 or nothing. Or unset 'finding', and name it alone "
            "in 'columns.label'."
        )
    return column


def _from_flags(roles: ColumnRoles, name: str, settings: DataSettings) -> list[Label]:
    column, finding = flags_of(roles, name), unmarked(name)
    present, absent = Label(finding), Label(_absence(finding))
    unsure = {"skip": Label("", UNCERTAIN), "positive": present, "negative": absent}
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


def _from_one_hot(roles: ColumnRoles, names: list[str]) -> list[Label]:
    """Several ones give a combined label, of which `pick_finding` or a warning takes care."""
    findings: list[list[str]] = [[] for _ in roles.table.rows]
    for name in names:
        column = flags_of(roles, name)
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
        Label("|".join(present), "" if present else _no_label("", line))
        for (line, _), present in zip(roles.table.rows, findings, strict=True)
    ]


def pick_finding(collection: Collection, finding: str) -> None:
    """Relabel the records as having this finding or not."""
    labels = {record.label for record in collection.records}
    findings = tables.findings_of(labels)
    parts = {label: [label, *findings[label]] for label in labels}
    spelt = {name_key(part): part for label in sorted(labels) for part in parts[label]}
    if not {name_key(finding), name_key(_absence(finding))} & spelt.keys():
        known = sorted({part for label in labels for part in findings[label]})
        raise unknown("finding", finding, known[:200])
    name = spelt.get(name_key(finding), finding)
    positive = {label for label in labels if name_key(name) in map(name_key, parts[label])}
    word = re.compile(rf"(?<!\w)(?<!no ){re.escape(name)}(?!\w)", re.IGNORECASE)
    if near := sorted(label for label in labels - positive if word.search(label)):
        collection.warnings.append(
            f"{some_of(map(repr, near), 4)} count as {_absence(name)!r}, since {name!r} is only a "
            "part of a finding there. If that is wrong, put | between the findings."
        )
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
    total, (first, findings) = sum(map(counts.__getitem__, combined)), next(iter(combined.items()))
    return [
        f"There are several findings, such as {first!r}, in {counted(total, 'image')}, and each "
        f"combination becomes a class of its own. To learn each: {set_flag('finding', 'all')}. "
        f"To pick one against the rest: {set_flag('finding', findings[0])}"
    ]


def _absence(finding: str) -> str:
    return f"no {finding}"
