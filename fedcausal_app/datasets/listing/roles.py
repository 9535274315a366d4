"""Give a label file's columns their roles. The path's is the one whose cells name images."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from fedcausal_app.common.names import name_key, set_flag
from fedcausal_app.datasets.listing.cases import SERIES
from fedcausal_app.datasets.listing.columns import (
    MOSTLY,
    OPTIONAL,
    ROLES,
    ColumnRoles,
    MissingColumnError,
    key_of,
    matching,
    offer,
    other_side,
    quoted,
    side_of,
    unmarked,
)
from fedcausal_app.datasets.listing.label_column import find_label, finding_columns
from fedcausal_app.datasets.listing.locator import Locator
from fedcausal_app.datasets.listing.tables import (
    TextTable,
    is_blank,
    is_file_name,
    read_table,
)
from fedcausal_app.datasets.records import part_of
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.settings.schema import DataSettings

_PROBES = 24  # cells of a column, for which files are sought
_NO_PICTURE = r"mask|seg|label|roi|overlay|thumb|annot|^$|^unnamed|^index$"
_MOST_PROBED = 50  # columns
_BODY = re.compile(
    r"\b(head|neck|face|scalp|ear|arm|hand|leg|foot|back|chest|trunk|torso|abdomen|extremity|"
    r"breast|lung|liver|colon|skin|brain|kidney|prostate|bone)s?\b",
    re.IGNORECASE,
)


def read_roles(
    path: Path, settings: DataSettings, locator: Locator, needs_labels: bool = True
) -> ColumnRoles:
    """Read a label file, and give its columns their roles."""
    given = {role: name for role, name in settings.columns if name}
    wants_both_sides = not given.get("path", "").lower().endswith(",none")
    if not wants_both_sides:
        given["path"] = given["path"].rpartition(",")[0]

    def score_header(names: list[str]) -> int:
        return sum(
            bool(_named(given[role], names) if role in given else matching(role, names))
            for role in ("path", "label")
        )

    table = read_table(path, score_header)
    if not any(table.names):
        raise MissingColumnError(f"{path} is empty. Write a row for each image.")
    is_headless = any(map(is_file_name, table.names))
    is_headless |= not score_header(table.names) and _starts_with_data(table, locator)
    roles = ColumnRoles(table.without_header() if is_headless else table, {}, table.warnings)
    names = roles.table.names
    is_one_finding = settings.finding and not settings.is_multi_label
    if is_one_finding and "label" not in given and _named(str(settings.finding), names):
        given["label"] = settings.finding
    for role, wanted in given.items():
        if columns := _named(wanted, names):
            roles.columns[role] = columns
        elif (role, wanted.lower()) == ("case", SERIES):
            continue
        elif wanted.lower() != "none" or role in ("path", "label"):
            stray = next(part for part in wanted.split(",") if not _named(part, names))
            hint = f"{path} has the header {quoted(names)}. Correct 'columns.{role}'."
            raise MissingColumnError(str(unknown("column", stray, names, hint)))
    if "path" not in given:
        roles.columns["path"] = [_find_path(roles, locator)]
    twin = other_side(roles.columns["path"][0], roles.ignored) if wants_both_sides else None
    if twin and _files_in(roles, twin, locator):
        roles.columns["path"].append(twin)
    for role in ["site", "split", "group"] + (["case"] if settings.has_cases else []):
        columns = [
            n for n in matching(role, roles.ignored) if role != "site" or _are_sites(table, n)
        ]
        if role not in given and columns:
            roles.columns[role] = columns[:1]
            roles.warnings += _warn_of_rival(role, columns) if needs_labels else []
    if needs_labels:
        if "label" not in given:
            columns = finding_columns(roles, settings) if settings.is_multi_label else []
            roles.columns["label"] = columns or find_label(roles, settings, is_headless)
        paths = roles.columns["path"]
        roles.columns["path"] = [n for n in paths if roles.labels_for(side_of(n))] or paths
        roles.warnings += _warn_of_ignored(roles, set(given))
    roles.columns = {role: roles.columns[role] for role in ROLES if role in roles.columns}
    for name in (name for used in roles.columns.values() for name in used):
        if [*map(key_of, names)].count(key_of(name)) > 1:
            raise InputError(f"{path} has two columns called {name!r}. Remove one.")
    return roles


def _are_sites(table: TextTable, name: str) -> bool:
    """Not if a `site` is a place on the body, or a `Hospital No` a patient's number."""
    if name not in table.names or name != unmarked(name):
        return True
    cells = table.sample(name)
    if key_of(name).endswith(("no", "number")):
        return len(set(cells)) <= max(10, len(cells) / 50)
    return key_of(name) != "site" or 2 * sum(bool(_BODY.search(c)) for c in cells) <= len(cells)


def _named(wanted: str, names: list[str]) -> list[str]:
    """The column called `wanted`, or else one for each of its parts between commas."""
    if columns := [name for name in names if key_of(name) == key_of(wanted)]:
        return columns[:1]
    parts = [_named(part, names) for part in wanted.split(",")] if "," in wanted else [[]]
    return [part[0] for part in parts] if all(parts) else []


def _starts_with_data(table: TextTable, locator: Locator) -> bool:
    """Whether a cell of the header names an image, as those below it do."""
    for name in filter(None, table.names[:_PROBES]):
        below = next(filter(None, table.sample(name)), name)
        places = locator.first_match(name), locator.first_match(below)
        if places[0] and places[1] and places[0].is_file() == places[1].is_file():
            return True
    return False


def _files_in(roles: ColumnRoles, name: str, locator: Locator) -> list[Path | None]:
    """What some of the column's cells name. It is empty unless half of them name an image."""
    cells = [cell for cell in roles.table.sample(name) if not is_blank(cell)]
    places = list(map(locator.first_match, cells[:: len(cells) // _PROBES + 1]))
    return places if 2 * sum(map(bool, places)) >= len(places) else []


def _find_path(roles: ColumnRoles, locator: Locator) -> str:
    """The column whose cells name the most images. Among equals, one with a path's name."""
    table, known = roles.table, matching("path", roles.ignored)
    if known and _files_in(roles, known[0], locator):
        rivals = [name for name in known[1:] if _names_others(roles, known[0], name, locator)]
        roles.warnings += _warn_of_rival("path", [known[0], *rivals])
        return known[0]
    counts = {
        name: len(set(table.sample(name)))
        for name in roles.ignored[:_MOST_PROBED]
        if not (re.search(_NO_PICTURE, name_key(name)) or matching("label", [name]))
        if not any(roles.looks_like(role, name) for role in OPTIONAL)
        if _files_in(roles, name, locator)
    }
    if not counts:
        if (case := roles.first("case")) and not known:  # its ids name the cases' files or folders
            return case
        names_files = (n for n in roles.ignored if any(map(is_file_name, table.sample(n))))
        if name := next(chain(known, names_files), None):  # whose files will be said to be missing
            return name
        raise MissingColumnError(
            f"No column of {table.path} names images that lie beside it. Its header is "
            f"{quoted(table.names)}. If they lie elsewhere, set images=FOLDER."
        )
    is_whole = {name: all(_files_in(roles, name, locator)) for name in counts}
    best = max(counts, key=lambda name: (counts[name] * (is_whole[name] or 0.25), name in known))
    rivals = [
        name
        for name, count in counts.items()
        if count > MOSTLY * counts[best] and name != other_side(best, counts)
        if _names_others(roles, best, name, locator)
    ]
    if rivals:
        options = ((name, set_flag("columns.path", name)) for name in (best, *rivals))
        raise InputError(offer(table, "has several columns that name images", options))
    return best


def _names_others(roles: ColumnRoles, name: str, rival: str, locator: Locator) -> bool:
    theirs = _files_in(roles, rival, locator)
    pairs = zip(_files_in(roles, name, locator), theirs, strict=False)
    return any(a and b and a != b and b not in a.parents for a, b in pairs)


def _warn_of_rival(role: str, columns: list[str]) -> list[str]:
    if len(columns) < 2:
        return []
    return [
        f"The columns {' and '.join(map(repr, columns))} could each be the {role}, and "
        f"{columns[0]!r} is used. For another: {set_flag(f'columns.{role}', columns[1])}"
    ]


def _warn_of_ignored(roles: ColumnRoles, given: set[str]) -> Iterator[str]:
    """Warn of ignored columns that look like a site or a split."""
    for role, (meaning, risk) in OPTIONAL.items():
        columns = [name for name in roles.ignored if roles.looks_like(role, name)]
        columns = [name for name in columns if role != "site" or _are_sites(roles.table, name)]
        if not columns or role in given:
            continue
        listed = ", ".join(map(repr, columns))
        if role in roles.columns:
            risk = f"The {role} is read from {roles.by_role()[role]!r}."
            if any(repr(name) in warning for name in columns for warning in roles.warnings):
                continue
        use = set_flag(f"columns.{role}", columns[0])
        if role == "split" and not all(map(part_of, filter(None, roles.table.sample(columns[0])))):
            use = "call it `split`, and write train, validation or test in it"
        yield (
            f"The column {listed} looks like {meaning}, but is ignored. {risk} To use it: {use} "
            f"(or columns.{role}=none, for no {role})."
        )
