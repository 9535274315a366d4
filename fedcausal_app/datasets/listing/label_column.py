"""Find the column that is plainly the label, or stop and show those that could be."""

import math
import re
from itertools import chain

from fedcausal_app.common.names import name_key, set_flag
from fedcausal_app.datasets.listing.columns import (
    MOSTLY,
    OPTIONAL,
    ColumnRoles,
    MissingColumnError,
    key_of,
    matching,
    offer,
    quoted,
    resembles,
    unmarked,
)
from fedcausal_app.datasets.listing.multi_label import VAGUE, named_findings
from fedcausal_app.datasets.listing.tables import (
    TextTable,
    combined_labels,
    findings_of,
    is_blank,
    is_file_name,
    is_flag,
    is_fraction,
    is_one,
    is_uncertain,
)
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

_LISTS = r"findings?(name)?|tags?"
_NO_FINDING_COLUMN = r"sex|gender|(is)?(fe)?male|unlabeled|unnamed.*"
_NEARLY_ALL = 0.95
_MOST_CLASSES = 50  # of a column whose name does not suggest a label


def find_label(roles: ColumnRoles, settings: DataSettings, is_headless: bool) -> list[str]:
    """The one column that is plainly the label, or those that are one-hot. Else it stops."""
    table, known = roles.table, matching("label", roles.ignored)
    known = roles.ignored if is_headless and len(roles.ignored) == 1 else known
    if known and known[0] != unmarked(known[0]):
        return known[:1]
    named = [name for name in roles.ignored if resembles("label", name) and name not in known]
    rivals = [*known[:1], *(n for n in (*known[1:], *named) if _has_classes(table, n))]
    wanted = [name for name in rivals if _has_wanted_words(table, name, settings)]
    if len(wanted) == 1:
        return wanted
    if known and key_of(known[0]) == "category":  # as often a kind of visit, beside the label
        rivals += [n for n in _flag_columns(roles) if n not in rivals and _has_classes(table, n)]
    is_plain = known and not _is_doubtful(table, known[0])
    if is_plain and all(_is_renaming(table, known[0], name) for name in rivals[1:]):
        return known[:1]
    flags = _flag_columns(roles)
    others = [
        name
        for name in roles.ignored
        if _has_classes(table, name, _MOST_CLASSES) and _is_one_for_each_image(roles, name)
        if not any(roles.looks_like(role, name) for role in (*OPTIONAL, "reader", "place"))
    ]
    options = {name: set_flag("columns.label", name) for name in rivals}
    if not known and (share := _one_hot_share(table, flags)) >= MOSTLY:
        if share >= _NEARLY_ALL and set(others) <= set(flags):
            return flags
        options[flags[0]] = set_flag("columns.label", ",".join(flags))
    for name in (name for name in others if name not in options):
        is_finding = len(flags) > 1 and name in flags and key_of(name) != "nofinding"
        options[name] = set_flag("finding" if is_finding else "columns.label", name)
    if not options:
        raise MissingColumnError(
            f"{table.path} has no column that could be the label. Its header is "
            f"{quoted(table.names)}. Add one, or name it in 'columns.label'."
        )
    fault = "has no column that is plainly the label"
    raise (InputError if rivals else MissingColumnError)(offer(table, fault, options.items()))


def finding_columns(roles: ColumnRoles, settings: DataSettings) -> list[str]:
    """The label's columns in a multi-label task: one for each finding, or one that names them."""
    if "," in (whole := settings.finding or "") and key_of(whole) in map(key_of, roles.ignored):
        raise InputError(f"{whole!r} is one column, but reads as a list. Set task=single-label.")
    if wanted := {key_of(name) for name in named_findings(settings)}:
        flags = [name for name in roles.ignored if key_of(name) in wanted]
    else:
        flags = [
            name
            for name in _flag_columns(roles)
            if not re.fullmatch(_NO_FINDING_COLUMN, key_of(name))
            if not any(roles.looks_like(role, name) for role in (*OPTIONAL, "reader"))
        ]
    for name in roles.ignored:
        if name not in flags and (matching("label", [name]) or re.fullmatch(_LISTS, key_of(name))):
            cells = _filled(roles.table, name)
            words = {key_of(word) for word in chain(*findings_of(cells).values())}
            if all(map(is_flag, words)) or words & set(map(key_of, flags)):
                continue
            if len(flags) < 2 or combined_labels(cells):
                return [name]
            if not wanted:
                options = [set_flag("columns.label", each) for each in (name, ",".join(flags))]
                raise InputError(
                    f"In {roles.table.path}, the findings could be in {name!r} or in "
                    f"{quoted(flags)}. Add {' or '.join(options)}."
                )
    return flags


def _filled(table: TextTable, name: str) -> list[str]:
    return [cell for cell in table.sample(name) if not is_blank(cell)]


def _has_classes(table: TextTable, name: str, most: float = math.inf) -> bool:
    """Whether the column has several values, which recur and are no measurements."""
    cells = _filled(table, name)
    values = set(cells)
    is_measured = len(values) > 10 and any(map(is_fraction, values))
    is_unique = len(cells) >= 20 and len(values) > MOSTLY * len(cells)
    return 1 < len(values) <= most and not (is_measured or is_unique or is_file_name(cells[0]))


def _is_doubtful(table: TextTable, name: str) -> bool:
    cells = _filled(table, name)
    is_vague = 2 * sum(name_key(cell) in VAGUE for cell in cells) > len(cells)
    return is_vague or (len(set(cells)) > 1 and not _has_classes(table, name))


def _is_renaming(table: TextTable, name: str, other: str) -> bool:
    """Whether two columns say the same in other words, as a class's name and its number do."""
    pairs = set(zip(table.sample(name), table.sample(other), strict=True))
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _has_wanted_words(table: TextTable, name: str, settings: DataSettings) -> bool:
    """Whether it holds the `finding`, or else only words for the agreed classes."""
    values = set(_filled(table, name))
    if wanted := named_findings(settings):
        parts = chain(*findings_of(set(table.column(name))).values())
        return not set(map(name_key, wanted)).isdisjoint(map(name_key, parts))
    words = set(map(name_key, [*settings.classes, *settings.labels]))
    return bool(settings.classes and values) and set(map(name_key, values)) <= words


def _is_one_for_each_image(roles: ColumnRoles, name: str) -> bool:
    paths = roles.table.column(roles.columns["path"][0])
    return len(set(zip(paths, roles.table.column(name), strict=True))) == len(set(paths))


def _flag_columns(roles: ColumnRoles) -> list[str]:
    """The ignored columns that hold 1, 0, -1 and blanks. A stray cell gets its own error later."""
    samples = {name: roles.table.sample(name) for name in roles.ignored}
    return [
        name
        for name, cells in samples.items()
        if any(cells) and len({cell for cell in set(cells) if not is_flag(cell)}) <= 1
        if sum(map(is_flag, cells)) >= MOSTLY * len(cells)
    ]


def _one_hot_share(table: TextTable, flags: list[str]) -> float:
    """The share of rows that have exactly one 1 in these columns of ones and zeros."""
    rows = list(zip(*map(table.sample, flags), strict=True))
    if len(flags) < 2 or any(is_uncertain(cell) for row in set(rows) for cell in row):
        return 0
    return sum(sum(map(is_one, row)) == 1 for row in rows) / len(rows)
