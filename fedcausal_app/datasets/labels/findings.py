"""Give each row one label, from one column, from one-hot columns, or from many findings."""

from collections import Counter
from typing import NamedTuple

from fedcausal_app.common.names import name_key, set_flag
from fedcausal_app.datasets.labels import cells
from fedcausal_app.datasets.labels.columns import Roles
from fedcausal_app.datasets.labels.names import key_of, unmarked
from fedcausal_app.datasets.records import Collection
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.settings.schema import DataSettings

UNCERTAIN = "its finding is uncertain"


class Label(NamedTuple):
    """A row's class, or else why it has none."""

    name: str
    why_not: str = ""


def read_labels(roles: Roles, settings: DataSettings) -> list[Label]:
    """Each row's label. Warnings are added to those of `roles`."""
    names, lines = roles.columns["label"], [line for line, _ in roles.table.rows]
    own = [name for name in names if settings.finding and key_of(name) == key_of(settings.finding)]
    if own:
        return _from_flags(roles, own[0], settings)
    if len(names) > 1:
        return _from_one_hot(roles, names)
    column = roles.cells("label")
    if all(map(cells.is_flag, values := set(column))) and any(map(cells.is_uncertain, values)):
        roles.warnings.append(
            f"The column {names[0]!r} has -1 as a class. If that means uncertain, and a blank "
            f"means absent, use {set_flag('finding', names[0])}"
        )
    return [
        Label("", _no_label(cell, line)) if cells.is_blank(cell) else Label(cell)
        for line, cell in zip(lines, column, strict=True)
    ]


def _no_label(cell: str, line: int) -> str:
    rename = f": {cell!r} counts as blank, so rename it if it is a class" if cell else ""
    return f"no label in line {line}{rename}"


def _flags_of(roles: Roles, name: str) -> list[str]:
    column = roles.table.column(name)
    if strays := {cell for cell in set(column) if not cells.is_flag(cell)}:
        row = next(row for row, cell in enumerate(column) if cell in strays)
        raise InputError(
            f"{roles.table.path}, line {roles.table.rows[row][0]}: the column {name!r} holds "
            f"{column[row]!r}. Write 1, 0, -1 or nothing, or name it alone in 'columns.label'."
        )
    return column


def _from_flags(roles: Roles, name: str, settings: DataSettings) -> list[Label]:
    column, finding = _flags_of(roles, name), unmarked(name)
    present, absent = Label(finding), Label(_rest(finding))
    unsure = {"skip": Label("", UNCERTAIN), "positive": present, "negative": absent}
    meanings = {cell: present if cells.is_one(cell) else absent for cell in set(column)}
    meanings |= dict.fromkeys(filter(cells.is_uncertain, meanings), unsure[settings.uncertain])
    if count := sum(map(cells.is_blank, column)):
        roles.table.notes.append(f"{count:,} blank cell(s) of {finding!r} count as absent.")
    if settings.uncertain == "skip" and (count := sum(map(cells.is_uncertain, column))):
        roles.warnings.append(
            f"{count:,} row(s) have -1 for {finding!r}, and are left out. "
            "uncertain=positive or uncertain=negative keeps them."
        )
    return [meanings[cell] for cell in column]


def _from_one_hot(roles: Roles, names: list[str]) -> list[Label]:
    """Several ones give a combined label, of which `pick_finding` or a warning takes care."""
    found: list[list[str]] = [[] for _ in roles.table.rows]
    for name in names:
        column = _flags_of(roles, name)
        ones = set(filter(cells.is_one, set(column)))
        if any(map(cells.is_uncertain, set(column))):
            raise InputError(
                f"The column {name!r} of {roles.table.path} has -1, so it is not one-hot. Pick one "
                f"finding against the rest: {set_flag('finding', name)}"
            )
        for row, cell in enumerate(column):
            if cell in ones and name_key(name) != "unlabeled":  # Roboflow's column for no class
                found[row].append(name)
    return [
        Label("|".join(own), "" if own else _no_label("", line))
        for (line, _), own in zip(roles.table.rows, found, strict=True)
    ]


def pick_finding(collection: Collection, finding: str) -> None:
    """Relabel the records as having this finding or not."""
    labels = {record.label for record in collection.records}
    parts = {label: [label, *cells.findings_in(label)] for label in labels}
    spelt = {name_key(part): part for label in sorted(labels) for part in parts[label]}
    if not {name_key(finding), name_key(_rest(finding))} & spelt.keys():
        known = sorted({part for label in labels for part in cells.findings_in(label)})
        raise unknown("finding", finding, known[:200])
    name = spelt.get(name_key(finding), finding)
    positive = {label for label in labels if name_key(name) in map(name_key, parts[label])}
    collection.records = [
        record._replace(label=name if record.label in positive else _rest(name))
        for record in collection.records
    ]
    collection.notes.append(f"The classes are {name!r} and {_rest(name)!r}.")


def describe_combined(collection: Collection) -> list[str]:
    """A warning, if some labels list several findings."""
    counts = Counter(record.label for record in collection.records)
    if not (combined := cells.combined_labels(counts)):
        return []
    total, example = sum(counts[label] for label in combined), cells.findings_in(combined[0])[0]
    return [
        f"{total:,} image(s) have several findings, such as {combined[0]!r}. An image has one "
        "label, so each combination becomes a class of its own. To pick one finding against the "
        f"rest: {set_flag('finding', example)}"
    ]


def _rest(finding: str) -> str:
    return f"no {finding}"
