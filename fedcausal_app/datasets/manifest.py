"""A CSV manifest: a row for each image."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from unicodedata import normalize

from fedcausal_app.datasets.records import Collection, Record, check_distinct, part_of
from fedcausal_app.datasets.tables import read_table
from fedcausal_app.errors import InputError
from fedcausal_app.names import name_key
from fedcausal_app.storage import user_path

_SITES = ("site", "domain", "hospital", "centre", "center", "client")
_GROUPS = ("group", "patient", "subject")
_ENDINGS = ("", "id", "name", "no", "number")
# Where a file has several names for one column, the earliest here is taken.
_COLUMNS = {
    "path": ["path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img"],
    "label": ["label", "class", "classname", "category"],
    "site": [name + end for name in _SITES for end in _ENDINGS],
    "split": ["split", "subset", "set", "partition"],
    "group": [name + end for name in _GROUPS for end in _ENDINGS],
}
_BLANKS = {"na", "n/a", "#n/a", "<na>", "nan", "null"}


def read_manifest(path: Path) -> Collection:
    """List the images of a CSV manifest. Rows without a path or a label are skipped."""
    collection = Collection([])
    listing = cache(_list_folder)  # each folder is listed once
    seen: dict[Path, tuple[int, Record]] = {}
    for line, cells in read_table(path, _COLUMNS, required=("path", "label")):
        cells = {key: "" if cell.lower() in _BLANKS else cell for key, cell in cells.items()}
        if not cells["path"]:
            collection.skipped[f"{path}, line {line}"] = "no path"
            continue
        image = _find_file(path.parent, cells["path"], listing)
        if not cells["label"]:
            collection.skipped[str(image)] = f"no label in line {line}"
            continue
        names = (cells.get(column, "") for column in ("label", "site", "split", "group"))
        record = Record(image, *names)
        if record.part and not part_of(record.part):
            raise InputError(
                f"{path}, line {line}: unknown split {record.part!r}. "
                "Write train, validation or test."
            )
        first_line, first = seen.setdefault(image, (line, record))
        if list(map(name_key, first[1:])) != list(map(name_key, record[1:])):
            raise InputError(
                f"{path}: lines {first_line} and {line} disagree about {cells['path']}. Remove one."
            )
    # By path, so that sorting the sheet changes no result.
    records = [seen[image][1] for image in sorted(seen)]
    _check(records, path)
    part_of_group = {name_key(one.group): one.part for one in records if one.part and one.group}
    for record in records:
        part = record.part or part_of_group.get(name_key(record.group), "")
        collection.records.append(record._replace(domain=record.domain or "images", part=part))
    return collection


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


def _find_file(root: Path, text: str, listing: Callable[[Path], dict[str, list[str]]]) -> Path:
    """Find a file as Windows would: with either slash, and in any letter case."""
    exact = root / user_path(text)
    if os.path.lexists(exact):
        return exact
    wanted = root / text.replace("\\", "/")
    found = Path(wanted.anchor)
    for name in wanted.relative_to(found).parts:
        matches = listing(found).get(_folded(name), [])
        found /= matches[0] if len(matches) == 1 else name
    return found


def _list_folder(folder: Path) -> dict[str, list[str]]:
    """The names in a folder, grouped by their case-folded form."""
    names: dict[str, list[str]] = {}
    if os.path.isdir(folder) and os.access(folder, os.R_OK):
        for name in os.listdir(folder):
            names.setdefault(_folded(name), []).append(name)
    return names


def _folded(name: str) -> str:
    return normalize("NFC", name).casefold()
