"""Decide which column of a label file has which role, and say what was left out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fedcausal_app.common.names import set_flag, some_of
from fedcausal_app.datasets.labels import names as known
from fedcausal_app.datasets.labels.cells import is_flag, is_one, is_uncertain
from fedcausal_app.datasets.labels.names import ROLES, key_of
from fedcausal_app.datasets.labels.tables import Table, mismatch, read_table
from fedcausal_app.datasets.records import part_of
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.settings.schema import DataSettings

_MEANINGS = {"group": "a patient", "site": "a site", "split": "a split"}
_RISKS = {
    "group": "Its images may then both train and validate.",
    "site": "Its sites are then not told apart.",
    "split": "Rows that it marks for testing may then train.",
}
_SAMPLE = 2000  # rows, by which a column's content is judged
_MOSTLY = 0.8


class NotUnderstoodError(InputError):
    """A table lacks a column for the path or the label."""


@dataclass
class Roles:
    """The column that has each role. Only the label can have several."""

    table: Table
    columns: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def ignored(self) -> list[str]:
        """The columns that have no role."""
        used = {name for names in self.columns.values() for name in names}
        return [name for name in self.table.names if name and name not in used]

    def cells(self, role: str) -> list[str]:
        """The cells of the column with this role, or blanks if there is none."""
        if role not in self.columns:
            return [""] * len(self.table.rows)
        cells = self.table.column(self.columns[role][0])
        for (line, _), cell in zip(self.table.rows, cells, strict=True):
            if "\n" in cell:
                raise mismatch(self.table.path, line)
        return cells

    def shown(self) -> dict[str, str]:
        """Each role's column, as `columns.*` would name it."""
        return {role: ",".join(map(known.unmarked, self.columns[role])) for role in self.columns}

    def describe(self) -> str:
        """One line on which columns are used for what, and which are not."""
        used = ", ".join(f"{name!r} as the {role}" for role, name in self.shown().items())
        ignored = f" Ignored: {some_of(map(repr, self.ignored), 30)}." if self.ignored else ""
        return f"Columns: {used}.{ignored}"


def read_roles(path: Path, settings: DataSettings, needs_labels: bool = True) -> Roles:
    """Read a label file, and give its columns their roles."""
    roles = Roles(read_table(path, partial(_judge, settings)))
    names = roles.table.names
    given = {role: name for role, name in settings.columns if name}
    if settings.finding and "label" not in given and _named(settings.finding, names):
        given["label"] = settings.finding
    for role, wanted in given.items():
        if found := _named(wanted, names):
            roles.columns[role] = found
        elif wanted.lower() != "none" or role in ("path", "label"):
            stray = next(one for one in wanted.split(",") if not _named(one, names))
            hint = f"{path} has the header {_quoted(names)}. Correct 'columns.{role}'."
            raise NotUnderstoodError(str(unknown("column", stray, names, hint)))
    for role in ROLES:
        if role not in given and (found := known.matching(role, roles.ignored)):
            roles.columns[role] = found[:1]
            if len(found) > 1 and (needs_labels or role == "path"):
                roles.warnings.append(
                    f"The columns {' and '.join(map(repr, found))} could each be the {role}, and "
                    f"{found[0]!r} is used. For another: {set_flag(f'columns.{role}', found[1])}"
                )
    if "label" not in roles.columns and (one_hot := _one_hot_columns(roles)):
        roles.columns["label"] = one_hot
    if "path" not in roles.columns or (needs_labels and "label" not in roles.columns):
        raise _not_understood(roles, needs_labels)
    roles.columns = {role: roles.columns[role] for role in ROLES if role in roles.columns}
    for name in (name for used in roles.columns.values() for name in used):
        if len(_named(name, names, every=True)) > 1:
            raise InputError(f"{path} has two columns called {name!r}. Remove one.")
    roles.warnings += _suspects(roles, set(given)) if needs_labels else []
    return roles


def _judge(settings: DataSettings, names: list[str]) -> int:
    score = 0
    for role, wanted in (("path", settings.columns.path), ("label", settings.columns.label)):
        score += bool(_named(wanted, names) if wanted else known.matching(role, names))
    return score


def _named(wanted: str, names: list[str], every: bool = False) -> list[str]:
    """The column called `wanted`, or else one for each of its parts between commas."""
    if found := [name for name in names if key_of(name) == key_of(wanted)]:
        return found if every else found[:1]
    parts = [_named(part, names) for part in wanted.split(",")] if "," in wanted else [[]]
    return [part[0] for part in parts] if all(parts) else []


def _sample(roles: Roles, name: str) -> list[str]:
    rows, place = roles.table.rows, roles.table.names.index(name)
    return [cells[place] for _, cells in rows[:: len(rows) // _SAMPLE + 1]]


def _flag_columns(roles: Roles) -> list[str]:
    """The ignored columns that hold 1, 0, -1 and blanks. A stray cell gets its own error later."""
    samples = {name: _sample(roles, name) for name in roles.ignored}
    return [
        name
        for name, cells in samples.items()
        if any(cells) and len({cell for cell in set(cells) if not is_flag(cell)}) <= 1
        if sum(map(is_flag, cells)) >= _MOSTLY * len(cells)
    ]


def _one_hot_columns(roles: Roles) -> list[str]:
    """The columns of ones and zeros, if most rows have exactly one 1 among them."""
    names = _flag_columns(roles)
    rows = list(zip(*(_sample(roles, name) for name in names), strict=True))
    if len(names) < 2 or any(is_uncertain(cell) for row in set(rows) for cell in row):
        return []
    return names if sum(sum(map(is_one, row)) == 1 for row in rows) >= _MOSTLY * len(rows) else []


def _suspects(roles: Roles, given: set[str]) -> Iterator[str]:
    """Warn of ignored columns that look like a patient, a site or a split."""
    for role, meaning in _MEANINGS.items():
        found = [name for name in roles.ignored if _looks_like(role, name, roles)]
        if not found or role in given:
            continue
        listed = ", ".join(map(repr, found))
        risk = _RISKS[role]
        if role in roles.columns:
            risk = f"The {role} is read from {roles.shown()[role]!r}."
            if any(repr(name) in warning for name in found for warning in roles.warnings):
                continue
        yield (
            f"The column {listed} looks like {meaning}, but is ignored. {risk} To use it: "
            f"{set_flag(f'columns.{role}', found[0])} (or columns.{role}=none, for no {role})."
        )


def _looks_like(role: str, name: str, roles: Roles) -> bool:
    if role == "split" and (cells := set(_sample(roles, name)) - {""}) and all(map(part_of, cells)):
        return True
    return known.resembles(role, name)


def _not_understood(roles: Roles, needs_labels: bool) -> NotUnderstoodError:
    """The error that quotes the header, with the settings that would probably read the file."""
    table, flags = roles.table, []
    missing = [r for r in ("path", "label")[: 1 + needs_labels] if r not in roles.columns]
    start = f"{table.path} has no column for the {' or the '.join(missing)}"
    if not table.rows or any(map(_is_file_name, table.names)):
        return NotUnderstoodError(
            f"{table.path} has no header row with the columns path, label, or no rows below it. "
            f"It starts with {_quoted(table.names)}. Add what is missing."
        )
    distinct = {name: set(_sample(roles, name)) - {""} for name in roles.ignored}
    if "path" in missing and distinct:
        best = max(distinct, key=lambda n: _merit_as_path(n, distinct[n]))
        flags.append(set_flag("columns.path", best))
        del distinct[best]
    if "label" in missing:
        findings = [name for name in _flag_columns(roles) if name in distinct]
        others = [n for n in distinct if not any(_looks_like(r, n, roles) for r in _MEANINGS)]
        if one_hot := _one_hot_columns(roles):
            flags.append(set_flag("columns.label", ",".join(one_hot)))
        elif len(findings) > 1:
            start += ", but several findings, of which you can pick one against the rest"
            best = max(findings, key=lambda n: (key_of(n) != "nofinding", len(distinct[n])))
            flags.append(set_flag("finding", best))
        elif others := [name for name in others if len(distinct[name]) > 1]:
            best = min(others, key=lambda n: (not known.resembles("label", n), len(distinct[n])))
            flags.append(set_flag("columns.label", best))
        else:
            flags.append(set_flag("columns.label", "NAME"))
    return NotUnderstoodError(
        f"{start}. Its header is {_quoted(table.names)}. Try: {' '.join(flags)}"
    )


def _merit_as_path(name: str, cells: set[str]) -> tuple[bool, int, bool]:
    return any(map(_is_file_name, cells)), len(cells), known.resembles("path", name)


def _is_file_name(cell: str) -> bool:
    return bool(re.search(r"\.(jpe?g|png|tiff?|bmp|dcm|webp|heic|gif)$", cell, re.IGNORECASE))


def _quoted(names: list[str]) -> str:
    text = ",".join(names)
    return repr(text if len(text) <= 600 else f"{text[:600]}...")
