"""A label file: a table whose rows label an image, a folder of them, or one for each side."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fedcausal_app.common.names import counted, name_key, set_flag, with_example
from fedcausal_app.datasets.groups import LOCAL, Groups, is_given, is_placeholder
from fedcausal_app.datasets.listing import tables
from fedcausal_app.datasets.listing.cases import SERIES
from fedcausal_app.datasets.listing.columns import ColumnRoles, side_of
from fedcausal_app.datasets.listing.labels import UNCERTAIN, Label, read_labels
from fedcausal_app.datasets.listing.locator import Locator
from fedcausal_app.datasets.listing.multi_label import NONE_KNOWN, agreed_findings, read_findings
from fedcausal_app.datasets.listing.roles import read_roles
from fedcausal_app.datasets.records import Collection, Record, check_distinct, part_of
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

_TIED = "its readers are evenly divided"
_MOST_UNUSED = 100  # columns, in which groups are sought


class NoLabelsError(InputError):
    """No row of a label file has a label."""


class _Row(NamedTuple):
    """What one row says of one image."""

    place: int  # among the table's rows
    label: Label
    reader: str
    record: Record


def read_label_file(path: Path, settings: DataSettings, needs_labels: bool = True) -> Collection:
    """List the images of a label file. Rows without a path or a label are skipped.

    Unless it `needs_labels`, all images are listed with none, in the table's order.
    """
    locator = Locator(path, settings)
    roles = read_roles(path, settings, locator, needs_labels)
    ignored = dict.fromkeys(roles.ignored, "a column without a role")
    listed = Collection([], {}, roles.warnings, [roles.describe()], roles.by_role(), ignored)
    rows_of = _rows_by_image(roles, settings, locator, listed, needs_labels)
    listed.notes += roles.table.notes
    for name in roles.ignored[:_MOST_UNUSED]:
        cells = ["" if tables.is_blank(cell) else cell for cell in roles.table.column(name)]
        listed.unused_cells[name] = {key[0]: cells[rows[0].place] for key, rows in rows_of.items()}
    if not needs_labels:
        listed.records = [rows[0].record for rows in rows_of.values()]
        return listed

    findings = tables.findings_of(row.label.name for rows in rows_of.values() for row in rows)
    outvoted = 0
    for (image, _), its_rows in sorted(rows_of.items()):  # so that their order changes no result
        rows = [row for row in its_rows if row.label.name] or its_rows[:1]
        label, is_disputed = _agreed_label(rows, roles, settings, findings)
        outvoted += is_disputed
        if label.name:
            listed.records.append(
                rows[0].record._replace(label=label.name, findings=label.findings)
            )
        else:
            is_chosen = label.why_not in (UNCERTAIN, _TIED, NONE_KNOWN)
            (listed.ignored if is_chosen else listed.skipped)[str(image)] = label.why_not
    if outvoted:
        listed.warnings.append(
            f"The readers differ on {counted(outvoted, 'image')}. The majority decides, and a tie "
            "is left out. To decide otherwise, keep one row for each image."
        )
    if others := locator.others_beside({image for image, _ in rows_of}):
        listed.ignored |= dict.fromkeys(map(str, others), f"not in {path.name}")
        text = f"Left out: {counted(len(others), 'image')} not in {path.name}."
        listed.notes.append(with_example(text, str(others[0])))
    _check(listed.records, path)
    group_of = Groups(listed.records, settings).key
    part_of_group = {group_of(r): r.part for r in listed.records if r.part and is_given(r)}
    listed.records = [
        r._replace(domain=r.domain or "images", part=r.part or part_of_group.get(group_of(r), ""))
        for r in listed.records
    ]
    return listed


def _rows_by_image(
    roles: ColumnRoles,
    settings: DataSettings,
    locator: Locator,
    listed: Collection,
    needs_labels: bool,
) -> dict[tuple[Path, str], list[_Row]]:
    """The rows of each image and its case. An image may belong to several cases."""
    table, rows_of = roles.table, defaultdict(list)
    sites, parts, readers = (roles.cells(roles.first(role)) for role in ("site", "split", "reader"))
    groups, cases = _given_groups(roles, sites), roles.cells(roles.first("case"))
    read = read_findings if settings.is_multi_label else read_labels

    @cache
    def labels_of(side: str | None) -> list[Label]:
        names = roles.labels_for(side) if needs_labels else []
        blank = Label("", f"no label for the side {side!r}")
        return read(roles, names, settings) if names else [blank] * len(table.rows)

    has_sides = (
        needs_labels and len(roles.columns["label"]) == 1 and side_of(roles.columns["label"][0])
    )
    columns = [(side_of(name), roles.cells(name)) for name in roles.columns["path"]]
    files = locator.locate([text for _, texts in columns for text in texts], listed.notes)
    if any(len(each) > 1 for each in files.values()) and not settings.has_cases:
        listed.warnings += [
            f"Each row labels all images of its folder, whatever {name!r} says. To label one "
            "image, write its path in the row."
            for name in roles.ignored
            if re.search(r"slice|frame|instance", name.lower())
        ]
    for place, (line, _) in enumerate(table.rows):
        images = []
        for side, texts in columns:
            for image in (its_files := files.get(texts[place], [])):
                is_open = has_sides and not side and len(its_files) > 1
                if is_open and not side_of(image.stem):
                    raise InputError(
                        f"{table.path}, line {line}: the label is one side's, and the name of "
                        f"{image.name} has no side. Give a column with each side's file."
                    )
                its_side = side_of(image.stem) if is_open else side
                images.append((image, labels_of(its_side if has_sides else None)[place]))
        if not images:
            listed.skipped[f"{table.path}, line {line}"] = "no path"
        elif needs_labels and parts[place] and not part_of(parts[place]):
            raise InputError(
                f"{table.path}, line {line}: unknown split {parts[place]!r}. "
                "Write train, validation or test, or set columns.split=none."
            )
        elif "case" in roles.columns and not cases[place]:
            raise InputError(f"{table.path}, line {line}: the case is blank. Fill it in.")
        case = cases[place]
        if len(images) > 1 and not case and (settings.columns.case or "").lower() != SERIES:
            case = next(texts[place] for _, texts in columns if texts[place])  # the row is one
        group = groups[place] or (f"{LOCAL}{images[0][0]}" if len(images) > 1 else "")
        for image, label in images:
            record = Record(image, label.name, sites[place], parts[place], group, case)
            rows_of[image, cases[place]].append(_Row(place, label, readers[place], record))
    return rows_of


def _given_groups(roles: ColumnRoles, sites: list[str]) -> list[str]:
    """Each row's group. A warning is added to those of `roles` if a site names only some."""
    cells = roles.cells(roles.first("group"))
    groups = ["" if is_placeholder(cell) and not cell.isdigit() else cell for cell in cells]
    pairs = list(zip(sites, groups, strict=True))
    with_groups = {site for site, group in pairs if group}
    if blanks := sum(site in with_groups and not group for site, group in pairs):
        roles.warnings.append(
            f"{roles.first('group')!r} is blank in {counted(blanks, 'row')}, whose images may "
            "then both train and validate. Fill it in."
        )
    return groups


def _agreed_label(
    rows: list[_Row], roles: ColumnRoles, settings: DataSettings, findings: dict[str, list[str]]
) -> tuple[Label, bool]:
    """The label that an image's rows give together, and whether its readers differ."""
    if len(rows) == 1:
        return rows[0].label, False

    def disagreement(row: _Row, other: _Row, fix: str) -> InputError:
        lines = " and ".join(str(roles.table.rows[each.place][0]) for each in (row, other))
        name = Path(str(row.record.image)).name
        return InputError(f"{roles.table.path}: lines {lines} disagree about {name}. {fix}")

    def place_of(record: Record) -> list[str]:
        group = record.group if is_given(record) else ""
        return [*map(name_key, (record.domain, record.part, group))]

    firsts: dict[str, _Row] = {}
    names: defaultdict[str, dict[str, str]] = defaultdict(dict)  # each reader's, by their key
    for row in rows:
        if place_of(row.record) != place_of(rows[0].record):
            raise disagreement(rows[0], row, "Remove one.")
        names[row.reader].setdefault(name_key(row.label.name), row.label.name)
        first = firsts.setdefault(row.reader, row)
        if len(names[row.reader]) > 1 and not (settings.finding or settings.is_multi_label):
            flag = set_flag("finding", findings[first.label.name][0])
            fix = f"Remove one. If each row is a finding, set finding=all, or pick one: {flag}"
            raise disagreement(first, row, fix)
    if settings.is_multi_label:
        return agreed_findings([row.label for row in rows], [row.reader for row in rows])
    votes = defaultdict(list)
    for its_names in names.values():
        parts = [part for name in its_names.values() for part in (name, *findings[name])]
        has_it = [part for part in parts if name_key(part) == name_key(settings.finding or "")]
        label = next(iter(has_it), parts[0])
        votes[bool(has_it) if settings.finding else name_key(label)].append(label)
    best, *rest = sorted(votes.values(), key=len, reverse=True)
    is_tied = rest and len(rest[0]) == len(best)
    return Label("", _TIED) if is_tied else Label(best[0]), bool(rest)


def _check(records: list[Record], where: Path) -> None:
    if not records:
        raise NoLabelsError(f"{where} lists no labelled image. Add a row for each.")
    nameless = [record for record in records if not record.domain]
    if 0 < len(nameless) < len(records):
        raise InputError(f"{where}: {nameless[0].image} has no site, though others do. Fill it in.")
    # Unlike `Cat` and `cat`, `A` and `a` may well be two classes.
    letters = {r.label for r in records if len(r.label) == 1 and r.label.isalpha()}
    check_distinct(letters, str(where))
    sides: dict[str, str] = {}
    for record in records:
        side = part_of(record.part)
        if not (is_given(record) and side):
            continue
        if (other := sides.setdefault(name_key(record.group), side)) != side:
            raise InputError(
                f"{where}: group {record.group!r} is in both {other} and {side}. Put it in one, "
                "or remove the split column."
            )
