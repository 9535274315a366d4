"""Divide labelled images by a column of their label file, for `evaluate --by`."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from fedcausal_app.common.names import name_key, spellings
from fedcausal_app.datasets.records import Collection
from fedcausal_app.errors import InputError, unknown

_FIELDS = {"site": "domain", "split": "part", "group": "group", "label": "label"}  # of a `Record`
_BLANK = "(blank)"
_MOST_NUMBERS, _MOST_BANDS, _MOST_SUBGROUPS = 10, 10, 100


def subgroups_of(listed: Collection, column: str) -> tuple[dict[Any, str], list[str]]:
    """Each image's subgroup, and the subgroups in order. Many numbers, as of age, go into bands."""
    cells = _cells_of(listed, column)
    values = set(cells.values()) - {""}
    spelt = spellings(values)
    names = _bands(values)
    names |= {value: spelt[name_key(value)] for value in sorted(values - names.keys())}
    subgroups = list(dict.fromkeys(names.values()))
    if len(subgroups) > _MOST_SUBGROUPS:
        raise InputError(
            f"{column!r} has {len(subgroups):,} values, and --by takes {_MOST_SUBGROUPS}. "
            "Give a column that many images share, such as the scanner."
        )
    by_image = {image: names.get(cell, _BLANK) for image, cell in cells.items()}
    return by_image, subgroups + ([_BLANK] if "" in cells.values() else [])


def _cells_of(listed: Collection, column: str) -> dict[Any, str]:
    roles = {name: role for role, name in listed.columns.items() if role in _FIELDS}
    if not listed.columns and len({record.domain for record in listed.records}) > 1:
        roles = {"site": "site"}  # of folders, by their `layout`
    for name, cells in listed.unused_cells.items():
        if name_key(name) == name_key(column):
            return cells
    for name, role in roles.items():
        if name_key(name) == name_key(column):
            return {record.image: getattr(record, _FIELDS[role]) for record in listed.records}
    if known := [*listed.unused_cells, *roles]:
        raise unknown("column", column, known)
    raise InputError(f"Folders have no column {column!r}. Give a label file that has it.")


def _bands(values: Iterable[str]) -> dict[str, str]:
    """Each number's band of round width, the lowest first. Empty unless there are many numbers."""
    numbers: dict[str, float] = {}
    for value in values:
        with suppress(ValueError):  # such as ">89", which stays a subgroup of its own
            if math.isfinite(number := float(value.replace(",", "."))):
                numbers[value] = number
    if len(set(numbers.values())) <= _MOST_NUMBERS:
        return {}
    least = (max(numbers.values()) - min(numbers.values())) / _MOST_BANDS
    power = 10.0 ** math.floor(math.log10(least))
    width = next(step * power for step in (1, 2, 5, 10) if step * power >= least)
    bands = {}
    for value in sorted(numbers, key=numbers.__getitem__):
        start = math.floor(round(numbers[value] / width, 9)) * width
        bands[value] = f"{start:.12g} to under {start + width:.12g}"
    return bands
