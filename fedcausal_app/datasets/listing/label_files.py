"""A label file: a table with a row for each image, labelled by one column or by several."""

import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fedcausal_app.common.names import counted, name_key, set_flag, some_of, with_example
from fedcausal_app.datasets.groups import LOCAL, Groups, is_given, is_placeholder
from fedcausal_app.datasets.listing import tables
from fedcausal_app.datasets.listing.columns import ColumnRoles, key_of, side_of, unmarked
from fedcausal_app.datasets.listing.locator import Locator
from fedcausal_app.datasets.listing.roles import read_roles
from fedcausal_app.datasets.records import Collection, Record, check_distinct, part_of
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.settings.schema import DataSettings

_UNCERTAIN, _TIED = "its finding is uncertain", "its readers are evenly divided"
_MOST_UNUSED = 100  # columns, in which groups are sought


class _Label(NamedTuple):
    """A row's class, or else why it has none."""

    name: str
    why_not: str = ""


class _Row(NamedTuple):
    """What one row says of one image."""

    place: int  # among the table's rows
    label: _Label
    reader: str
    record: Record


def read_label_file(path: Path, settings: DataSettings, needs_labels: bool = True) -> Collection:
    """List the images of a label file. Rows without a path or a label are skipped.

    Unless it `needs_labels`, all images are listed with none, in the table's order.
    """
    locator = Locator(path, settings.images)
    roles = read_roles(path, settings, locator, needs_labels)
    ignored = dict.fromkeys(roles.ignored, "a column without a role")
    listed = Collection([], {}, roles.warnings, [roles.describe()], roles.by_role(), ignored)
    rows_of = _rows_by_image(roles, settings, locator, listed, needs_labels)
    listed.notes += roles.table.notes
    for name in roles.ignored[:_MOST_UNUSED]:
        cells = ["" if tables.is_blank(cell) else cell for cell in roles.table.column(name)]
        listed.unused_cells[name] = {image: cells[rows[0].place] for image, rows in rows_of.items()}
    if not needs_labels:
        listed.records = [rows[0].record for rows in rows_of.values()]
        return listed

    findings = tables.findings_of(row.label.name for rows in rows_of.values() for row in rows)
    outvoted = 0
    for image in sorted(rows_of):  # so that sorting the sheet changes no result
        label, is_disputed = _agreed_label(rows_of[image], roles, settings, findings)
        outvoted += is_disputed
        if label.name:
            listed.records.append(rows_of[image][0].record._replace(label=label.name))
        else:
            is_chosen = label.why_not in (_UNCERTAIN, _TIED)
            (listed.ignored if is_chosen else listed.skipped)[str(image)] = label.why_not
    if outvoted:
        listed.warnings.append(
            f"The readers differ on {counted(outvoted, 'image')}. The majority decides, and a tie "
            "is left out. To decide otherwise, keep one row for each image."
        )
    if others := locator.others_beside(rows_of.keys()):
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
) -> dict[Path, list[_Row]]:
    table, rows_of = roles.table, defaultdict(list)
    sites, parts, groups, readers = (
        roles.cells(roles.first(role)) for role in ("site", "split", "group", "reader")
    )
    groups = ["" if is_placeholder(cell) and not cell.isdigit() else cell for cell in groups]
    with_groups = {site for site, group in zip(sites, groups, strict=True) if group}
    pairs = zip(sites, groups, strict=True)
    if blanks := sum(site in with_groups and not group for site, group in pairs):
        listed.warnings.append(
            f"{roles.first('group')!r} is blank in {counted(blanks, 'row')}, whose "
            "images may then both train and validate. Fill it in."
        )

    @cache
    def labels_of(side: str | None) -> list[_Label]:
        names = roles.labels_for(side) if needs_labels else []
        blank = _Label("", f"no label for the side {side!r}")
        return _read_labels(roles, names, settings) if names else [blank] * len(table.rows)

    has_sides = (
        needs_labels and len(roles.columns["label"]) == 1 and side_of(roles.columns["label"][0])
    )
    columns = [(side_of(name), roles.cells(name)) for name in roles.columns["path"]]
    files = locator.locate([text for _, texts in columns for text in texts], listed.notes)
    if any(len(each) > 1 for each in files.values()):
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
        group = groups[place] or (f"{LOCAL}{images[0][0]}" if len(images) > 1 else "")
        for image, label in images:
            record = Record(image, label.name, sites[place], parts[place], group)
            rows_of[image].append(_Row(place, label, readers[place], record))
    return rows_of


def _agreed_label(
    rows: list[_Row], roles: ColumnRoles, settings: DataSettings, findings: dict[str, list[str]]
) -> tuple[_Label, bool]:
    """The label that an image's rows give together, and whether its readers differ."""
    if len(labelled := [row for row in rows if row.label.name]) < 2:
        rows[:] = labelled or rows
        return rows[0].label, False

    def disagreement(row: _Row, other: _Row, fix: str) -> InputError:
        lines = " and ".join(str(roles.table.rows[each.place][0]) for each in (row, other))
        name = Path(str(row.record.image)).name
        return InputError(f"{roles.table.path}: lines {lines} disagree about {name}. {fix}")

    rows[:], firsts = labelled, dict[str, _Row]()
    names: defaultdict[str, dict[str, str]] = defaultdict(dict)  # each reader's, by their key
    for row in rows:
        places = [
            [
                *map(name_key, each.record[2:4]),
                is_given(each.record) and name_key(each.record.group),
            ]
            for each in (rows[0], row)
        ]
        if places[0] != places[1]:
            raise disagreement(rows[0], row, "Remove one.")
        names[row.reader].setdefault(name_key(row.label.name), row.label.name)
        first = firsts.setdefault(row.reader, row)
        if len(names[row.reader]) > 1 and not settings.finding:
            flag = set_flag("finding", findings[first.label.name][0])
            fix = f"Remove one. If each row is a finding, pick one against the rest: {flag}"
            raise disagreement(first, row, fix)
    votes = defaultdict(list)
    for its_names in names.values():
        parts = [part for name in its_names.values() for part in (name, *findings[name])]
        has_it = [part for part in parts if name_key(part) == name_key(settings.finding or "")]
        label = next(iter(has_it), parts[0])
        votes[bool(has_it) if settings.finding else name_key(label)].append(label)
    best, *rest = sorted(votes.values(), key=len, reverse=True)
    is_tied = rest and len(rest[0]) == len(best)
    return _Label("", _TIED) if is_tied else _Label(best[0]), bool(rest)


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
        if not (is_given(record) and side):
            continue
        if (other := sides.setdefault(name_key(record.group), side)) != side:
            raise InputError(
                f"{where}: group {record.group!r} is in both {other} and {side}. Put it in one, "
                "or remove the split column."
            )


def _read_labels(roles: ColumnRoles, names: list[str], settings: DataSettings) -> list[_Label]:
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
            f"{column[row]!r}. Write 1, 0, -1 or nothing. Or unset 'finding', and name it alone "
            "in 'columns.label'."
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
        f"There are several findings, such as {first!r}, in {counted(total, 'image')}. An "
        "image has one label, so each combination becomes a class of its own. To pick one finding "
        f"against the rest: {set_flag('finding', findings[0])}"
    ]


def _absence(finding: str) -> str:
    return f"no {finding}"
