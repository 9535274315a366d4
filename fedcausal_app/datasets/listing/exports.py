"""JSON label files as flat rows: plain objects, COCO, and Label Studio's and FiftyOne's exports."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedcausal_app.datasets.records import part_of
from fedcausal_app.errors import InputError

Item = dict[str, Any]
UNANNOTATED = "unannotated"  # the label of an image in which COCO's annotations mark nothing


def read_objects(path: Path, text: str) -> list[tuple[int, Item]]:
    """The file's rows, each with its line, or with its place in a list."""
    values = _parse(path, text)
    try:
        if len(values) == 1:
            values = list(enumerate(_items(values[0][1]), 1))
        for line, item in values:
            if not isinstance(item, dict):
                raise InputError(f'{path}, line {line}: write an object, as {{"path": "a.png"}}.')
        return [
            (line, dict(_flat(row)))
            for line, item in values
            for row in (_annotations(item) if isinstance(item.get("data"), dict) else [item])
        ]
    except (AttributeError, IndexError, KeyError, RecursionError, TypeError) as error:
        raise InputError(
            f"{path} is not a table, nor a whole export of COCO, Label Studio or FiftyOne "
            f"({error!r}). Write one object for each image, in a list."
        ) from None


def _parse(path: Path, text: str) -> list[tuple[int, Any]]:
    """The file's one value, or else that of each line."""
    lines = [(n, line) for n, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    has_lines = len(lines) > 1 and lines[0][1].strip()[0] + lines[0][1].strip()[-1] == "{}"
    values = []
    for number, part in lines if has_lines or not lines else [(1, text)]:
        try:
            values.append((number, json.loads(part)))
        except (ValueError, RecursionError) as error:
            line = number if has_lines else getattr(error, "lineno", 1)
            raise InputError(
                f"{path}, line {line}: it is not JSON ({getattr(error, 'msg', 'too deep')}). Write "
                "one object on each line, or one list of objects."
            ) from None
    return values


def _items(whole: Any) -> list[Any]:
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    if {"images", "annotations"} <= whole.keys():
        return _coco(whole)
    if isinstance(labels := whole.get("labels"), dict):  # FiftyOne's labels.json
        classes = whole.get("classes")
        return [
            {"image": name, "label": classes[label] if classes and type(label) is int else label}
            for name, label in labels.items()
        ]
    lists = {key: part for key, part in whole.items() if isinstance(part, list) and part}
    tables = {key: part for key, part in lists.items() if all(isinstance(i, dict) for i in part)}
    if isinstance(whole.get("data"), dict):  # one task of Label Studio
        return [whole]
    if parts := [key for key in tables if part_of(key)]:
        return [item | {"split": key} for key in parts for item in tables[key]]
    if len(tables) == 1:
        return next(iter(tables.values()))
    if all(re.search(r"\.\w{3,4}$", key) for key in whole):  # from a file's name to its label
        return [{"path": key, "label": label} for key, label in whole.items()]
    return [whole]


def _coco(whole: Item) -> list[Item]:
    names = {category["id"]: category["name"] or "" for category in whole.get("categories", ())}
    labels = defaultdict(set)
    for note in whole["annotations"]:
        labels[note["image_id"]].add(str(names.get(note["category_id"], note["category_id"])))
    return [
        image | {"label": sorted(labels[image["id"]]) or UNANNOTATED} for image in whole["images"]
    ]


def _annotations(task: Item) -> Iterator[Item]:
    """A row for each of a Label Studio task's annotators, with a column for each question."""
    notes = [note for note in task.get("annotations", ()) if not note.get("was_cancelled")]
    for note in notes or [{}]:
        answers: defaultdict[str, list[Any]] = defaultdict(list)
        for result in note.get("result", ()):
            chosen = result.get("value", {}).get(result.get("type"))
            if isinstance(chosen, list) and result["type"] != "textarea":
                answers[result.get("from_name", "label")] += chosen
        yield task["data"] | {"annotator": str(note.get("completed_by", "")), **answers}


def _flat(item: Item, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in item.items():
        if isinstance(plain := _plain(value), dict):
            yield from _flat(plain, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", plain


def _plain(value: Any) -> Any:
    """The label within an object that wraps one."""
    if isinstance(value, list):
        return list(map(_plain, value))
    for key in ("label", "choices", "classifications") if isinstance(value, dict) else ():
        if key in value:
            return _plain(value[key])
    return value
