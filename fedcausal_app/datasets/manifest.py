"""A label file: a table with a row for each image."""

import re
from pathlib import Path

from fedcausal_app.common.names import name_key, with_example
from fedcausal_app.datasets.groups import Groups
from fedcausal_app.datasets.labels.cells import is_blank
from fedcausal_app.datasets.labels.columns import Roles, read_roles
from fedcausal_app.datasets.labels.findings import UNCERTAIN, read_labels
from fedcausal_app.datasets.labels.locating import Locator
from fedcausal_app.datasets.records import Collection, Record, check_distinct, part_of
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.stored.files import cache_folder

_PATIENT_FOLDER = re.compile(r"(?:^|[/\\])((?:patient|subject)[_-]?\d+)[/\\]", re.IGNORECASE)


def read_manifest(path: Path, settings: DataSettings) -> Collection:
    """List the images of a label file. Rows without a path or a label are skipped."""
    roles = read_roles(path, settings)
    labels, notes = read_labels(roles, settings), [roles.describe()]
    texts, sites, parts, groups = (_cells(roles, r) for r in ("path", "site", "split", "group"))
    if not any(groups) and not settings.columns.group:
        groups = _patients_in(texts, notes)
    files = _locate(path, texts, settings, notes)
    ignored = dict.fromkeys(roles.ignored, "a column without a role")
    collection = Collection(
        [], {}, roles.warnings, notes + roles.table.notes, roles.shown(), ignored
    )
    seen: dict[Path, tuple[int, Record]] = {}
    rows = zip(roles.table.rows, texts, labels, sites, parts, groups, strict=True)
    for (line, _), text, label, *others in rows:
        if not text:
            collection.skipped[f"{path}, line {line}"] = "no path"
            continue
        image = files[text]
        if not label.name:
            left_out = collection.ignored if label.why_not == UNCERTAIN else collection.skipped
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
    part_of_group = {group_of(one): one.part for one in records if one.part and one.group}
    for record in records:
        part = record.part or part_of_group.get(group_of(record), "")
        collection.records.append(record._replace(domain=record.domain or "images", part=part))
    return collection


def list_files(path: Path, settings: DataSettings, notes: list[str]) -> list[Path]:
    """The files that a table names, in its order, whether or not it labels them."""
    roles = read_roles(path, settings, needs_labels=False)
    notes += [f"The column {roles.shown()['path']!r} of {path} names the images.", *roles.warnings]
    return list(_locate(path, _cells(roles, "path"), settings, notes).values())


def _cells(roles: Roles, role: str) -> list[str]:
    return ["" if is_blank(cell) else cell for cell in roles.cells(role)]


def _locate(
    path: Path, texts: list[str], settings: DataSettings, notes: list[str]
) -> dict[str, Path]:
    is_copy = path.is_relative_to(cache_folder().absolute())  # of a Python dataset
    locator = Locator(path, settings.images, not is_copy)
    files = locator.locate([text for text in texts if text])
    notes += locator.notes
    return files


def _patients_in(texts: list[str], notes: list[str]) -> list[str]:
    """The patient that each path names, as `train/patient0007/study1/view1.jpg` does."""
    patients = [found[1] if (found := _PATIENT_FOLDER.search(text)) else "" for text in texts]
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
