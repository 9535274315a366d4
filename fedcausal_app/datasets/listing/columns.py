"""Decide which column of a label file has which role, and say what was left out."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fedcausal_app.common.names import name_key, set_flag, some_of
from fedcausal_app.datasets.listing.tables import (
    TextTable,
    broken_row,
    is_flag,
    is_one,
    is_uncertain,
    read_table,
)
from fedcausal_app.datasets.records import part_of
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.settings.schema import DataSettings

ROLES = ("path", "label", "site", "split", "group")


def _with_endings(*names: str) -> list[str]:
    return [name + end for name in names for end in ("", "id", "name", "no", "number")]


# Where a file has several names for one role, the earliest here is taken.
_NAMES = {
    "path": ["path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img"],
    "label": ["label", "class", "classname", "category"],
    # `site` comes late, because in a hospital's table it is as often a place on the body.
    "site": _with_endings("hospital", "centre", "center", "site", "domain", "client"),
    "split": ["split", "subset", "set", "partition"],
    "group": _with_endings("group", "patient", "subject"),
}
_NAMES["path"] += ["imagename", "imagefile", "imagefilename", "imageindex", "imageid", "isicid"]
_NAMES["label"] += ["labels", "findinglabels", "choice", "dx", "diagnosis"]

_LIKE = {
    "path": r"path|file|im(a?g|age)|photo|pic|scan|slide",
    "label": r"label|class|target|diagnos|finding|grade|level|pathology|type|outcome|^y$",
    "group": r"^((pat|pt)(id|no)|pid|mrn|patient|subject|lesion|case|study|person|group)$"
    r"|(patient|subject|lesion|case|study|person|participant|exam|slide|series|video|accession"
    r"|specimen|donor|group)(instance)?(id|uid|no|nr|num|number|code|key)$",
    "site": r"^(dataset|(data)?source|origin|site|domain|client|lab|scanner)(id|name|code)?$"
    r"|(hospital|clinic|institution|institute|facility|centre|center|provider)(id|name|code)?$",
    "split": r"^k?fold|split|subset|partition|^is(train|test|valid)",
}
# For the roles that may be absent: what such a column holds, and the risk of ignoring it.
_OPTIONAL = {
    "group": ("a patient", "Its images may then both train and validate."),
    "site": ("a site", "Its sites are then not told apart."),
    "split": ("a split", "Rows that it marks for testing may then train."),
}
_MOSTLY = 0.8
_MARK = re.compile(rf" \((?:{'|'.join(ROLES)})\)$")


def marked(name: str, role: str) -> str:
    """A column's name with its role, as the copy of a Python dataset has it."""
    return f"{name} ({role})"


def unmarked(name: str) -> str:
    """Undo `marked`."""
    return _MARK.sub("", name)


def key_of(name: str) -> str:
    """A key to compare columns' names by."""
    return name_key(unmarked(name))


def is_known(name: str) -> bool:
    """Whether a column gets a role by its name alone."""
    return any(name_key(name) in names for names in _NAMES.values())


def matching(role: str, names: Iterable[str]) -> list[str]:
    """The columns whose name gives them this role, the likeliest first."""
    order = _NAMES[role]
    ranks = {name: order.index(key) for name in names if (key := name_key(name)) in order}
    ranks |= {name: -1 for name in names if name.endswith(marked("", role))}
    return sorted(ranks, key=ranks.__getitem__)


def _resembles(role: str, name: str) -> bool:
    """Whether the name suggests this role, though too weakly to take it."""
    return bool(re.search(_LIKE[role], re.sub(r"[\W_]", "", name_key(name))))


class MissingColumnError(InputError):
    """A table lacks a column for the path or the label."""


@dataclass
class ColumnRoles:
    """The column that has each role. Only the label can have several."""

    table: TextTable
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
                raise broken_row(self.table.path, line)
        return cells

    def by_role(self) -> dict[str, str]:
        """Each role's column, as `columns.*` would name it."""
        return {role: ",".join(map(unmarked, self.columns[role])) for role in self.columns}

    def describe(self) -> str:
        """One line on which columns are used for what, and which are not."""
        used = ", ".join(f"{name!r} as the {role}" for role, name in self.by_role().items())
        ignored = f" Ignored: {some_of(map(repr, self.ignored), 30)}." if self.ignored else ""
        return f"Columns: {used}.{ignored}"

    def looks_like(self, role: str, name: str) -> bool:
        """Whether the column's name, or for a split its cells, suggest this role."""
        cells = set(self.table.sample(name)) - {""} if role == "split" else set()
        return bool(cells and all(map(part_of, cells))) or _resembles(role, name)


def read_roles(path: Path, settings: DataSettings, needs_labels: bool = True) -> ColumnRoles:
    """Read a label file, and give its columns their roles."""
    given = {role: name for role, name in settings.columns if name}

    def score_header(names: list[str]) -> int:
        return sum(
            bool(_named(given[role], names) if role in given else matching(role, names))
            for role in ("path", "label")
        )

    roles = ColumnRoles(read_table(path, score_header))
    names = roles.table.names
    if settings.finding and "label" not in given and _named(settings.finding, names):
        given["label"] = settings.finding
    for role, wanted in given.items():
        if columns := _named(wanted, names):
            roles.columns[role] = columns
        elif wanted.lower() != "none" or role in ("path", "label"):
            stray = next(part for part in wanted.split(",") if not _named(part, names))
            hint = f"{path} has the header {_quoted(names)}. Correct 'columns.{role}'."
            raise MissingColumnError(str(unknown("column", stray, names, hint)))
    for role in ROLES:
        if role not in given and (columns := matching(role, roles.ignored)):
            roles.columns[role] = columns[:1]
            if len(columns) > 1 and (needs_labels or role == "path"):
                flag = set_flag(f"columns.{role}", columns[1])
                roles.warnings.append(
                    f"The columns {' and '.join(map(repr, columns))} could each be the {role}, and "
                    f"{columns[0]!r} is used. For another: {flag}"
                )
    if "label" not in roles.columns and (one_hot := _one_hot_columns(roles)):
        roles.columns["label"] = one_hot
    if "path" not in roles.columns or (needs_labels and "label" not in roles.columns):
        raise _missing_column(roles, needs_labels)
    roles.columns = {role: roles.columns[role] for role in ROLES if role in roles.columns}
    for name in (name for used in roles.columns.values() for name in used):
        if [*map(key_of, names)].count(key_of(name)) > 1:
            raise InputError(f"{path} has two columns called {name!r}. Remove one.")
    roles.warnings += _warn_of_ignored(roles, set(given)) if needs_labels else []
    return roles


def _named(wanted: str, names: list[str]) -> list[str]:
    """The column called `wanted`, or else one for each of its parts between commas."""
    if columns := [name for name in names if key_of(name) == key_of(wanted)]:
        return columns[:1]
    parts = [_named(part, names) for part in wanted.split(",")] if "," in wanted else [[]]
    return [part[0] for part in parts] if all(parts) else []


def _flag_columns(roles: ColumnRoles) -> list[str]:
    """The ignored columns that hold 1, 0, -1 and blanks. A stray cell gets its own error later."""
    samples = {name: roles.table.sample(name) for name in roles.ignored}
    return [
        name
        for name, cells in samples.items()
        if any(cells) and len({cell for cell in set(cells) if not is_flag(cell)}) <= 1
        if sum(map(is_flag, cells)) >= _MOSTLY * len(cells)
    ]


def _one_hot_columns(roles: ColumnRoles) -> list[str]:
    """The columns of ones and zeros, if most rows have exactly one 1 among them."""
    names = _flag_columns(roles)
    rows = list(zip(*(roles.table.sample(name) for name in names), strict=True))
    if len(names) < 2 or any(is_uncertain(cell) for row in set(rows) for cell in row):
        return []
    return names if sum(sum(map(is_one, row)) == 1 for row in rows) >= _MOSTLY * len(rows) else []


def _warn_of_ignored(roles: ColumnRoles, given: set[str]) -> Iterator[str]:
    """Warn of ignored columns that look like a patient, a site or a split."""
    for role, (meaning, risk) in _OPTIONAL.items():
        columns = [name for name in roles.ignored if roles.looks_like(role, name)]
        if not columns or role in given:
            continue
        listed = ", ".join(map(repr, columns))
        if role in roles.columns:
            risk = f"The {role} is read from {roles.by_role()[role]!r}."
            if any(repr(name) in warning for name in columns for warning in roles.warnings):
                continue
        yield (
            f"The column {listed} looks like {meaning}, but is ignored. {risk} To use it: "
            f"{set_flag(f'columns.{role}', columns[0])} (or columns.{role}=none, for no {role})."
        )


def _missing_column(roles: ColumnRoles, needs_labels: bool) -> MissingColumnError:
    """The error that quotes the header, with the settings that would probably read the file."""
    table, flags = roles.table, []
    missing = [r for r in ("path", "label")[: 1 + needs_labels] if r not in roles.columns]
    start = f"{table.path} has no column for the {' or the '.join(missing)}"
    if not table.rows or any(map(_is_file_name, table.names)):
        return MissingColumnError(
            f"{table.path} has no header row with the columns path, label, or no rows below it. "
            f"It starts with {_quoted(table.names)}. Add what is missing."
        )
    distinct = {name: set(roles.table.sample(name)) - {""} for name in roles.ignored}
    if "path" in missing and distinct:
        ranks = {
            name: (any(map(_is_file_name, cells)), len(cells), _resembles("path", name))
            for name, cells in distinct.items()
        }
        best = max(ranks, key=ranks.__getitem__)
        flags.append(set_flag("columns.path", best))
        del distinct[best]
    if "label" in missing:
        findings = [name for name in _flag_columns(roles) if name in distinct]
        others = [n for n in distinct if not any(roles.looks_like(r, n) for r in _OPTIONAL)]
        if one_hot := _one_hot_columns(roles):
            flags.append(set_flag("columns.label", ",".join(one_hot)))
        elif len(findings) > 1:
            start += ", but several findings, of which you can pick one against the rest"
            best = max(findings, key=lambda n: (key_of(n) != "nofinding", len(distinct[n])))
            flags.append(set_flag("finding", best))
        elif others := [name for name in others if len(distinct[name]) > 1]:
            best = min(others, key=lambda n: (not _resembles("label", n), len(distinct[n])))
            flags.append(set_flag("columns.label", best))
        else:
            flags.append(set_flag("columns.label", "NAME"))
    return MissingColumnError(
        f"{start}. Its header is {_quoted(table.names)}. Try: {' '.join(flags)}"
    )


def _is_file_name(cell: str) -> bool:
    return bool(re.search(r"\.(jpe?g|png|tiff?|bmp|dcm|webp|heic|gif)$", cell, re.IGNORECASE))


def _quoted(names: list[str]) -> str:
    text = ",".join(names)
    return repr(text if len(text) <= 600 else f"{text[:600]}...")
