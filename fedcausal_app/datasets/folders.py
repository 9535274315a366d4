"""A folder of images, whose layout says each one's domain, class and part."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fedcausal_app.datasets.records import Collection, Record, check_distinct, part_of
from fedcausal_app.datasets.walk import find_images
from fedcausal_app.errors import InputError
from fedcausal_app.names import name_key

_WRAPPERS = {"images", "imgs", "kfold"}
_NOT_CLASSES = _WRAPPERS | {"masks", "labels"}
_LAYOUTS = "<domain>/<class>/<image> or <class>/<image>"


class _Leaf(NamedTuple):
    """A folder that holds images."""

    levels: tuple[str, ...]  # the folders down to it, less those that name a part or only wrap
    part: str
    images: list[Path]


def read_folder(root: Path, has_domains: bool | None = None) -> Collection:
    """Unless told, take the top folders for domains if most images lie two levels down or more."""
    leaves = _find_leaves(root)
    if has_domains is None:
        sizes = [0, 0]
        for leaf in leaves:
            sizes[len(leaf.levels) >= 2] += len(leaf.images) * bool(leaf.levels)
        has_domains = sizes[1] > sizes[0]
    depth = 2 if has_domains else 1
    placed = [leaf for leaf in leaves if len(leaf.levels) >= depth]
    if not placed:
        raise InputError(
            f"{root} has no images laid out as {_LAYOUTS}. "
            "Give the folder above the domains' or the classes' folders."
        )
    _check_names(root, placed, depth)
    records = [
        Record(image, levels[depth - 1], levels[0] if has_domains else root.name, part)
        for levels, part, images in placed
        for image in images
    ]
    strays = [image for leaf in leaves if len(leaf.levels) < depth for image in leaf.images]
    return Collection(records, dict.fromkeys(map(str, strays), "not in a class's folder"))


def _find_leaves(root: Path) -> list[_Leaf]:
    images: defaultdict[tuple[str, ...], list[Path]] = defaultdict(list)
    for image in find_images(root):
        images[image.parts[len(root.parts) : -1]].append(image)
    children: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for path in images:
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)

    def holds_parts(folder: tuple[str, ...]) -> bool:
        """A lone `train` full of images is a class. So is one among `car` and `plane`."""
        names = children[folder]
        nested = [name for name in names if (*folder, name) in children]
        return all(map(part_of, nested or names)) and bool(nested or len(names) > 1)

    with_parts = {folder for folder in children if len(folder) < 3 and holds_parts(folder)}
    leaves = []
    for path, found in images.items():
        levels, part = [], ""
        for depth, name in enumerate(path):
            above = path[:depth]
            if not part and above in with_parts and part_of(name):
                part = name
            elif not (len(children[above]) == 1 and name.lower() in _WRAPPERS):
                levels.append(name)
        leaves.append(_Leaf(tuple(levels), part, found))
    return leaves


def _check_names(root: Path, leaves: Sequence[_Leaf], depth: int) -> None:
    siblings: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for levels, part, _ in leaves:
        for level in range(depth):
            siblings[part, *levels[:level]].add(levels[level])
    for (part, *above), names in siblings.items():
        folder = root.joinpath(*above)
        check_distinct(names, f"{folder} ({part})" if part else str(folder))
        if len(above) == depth - 1 and {name_key(name) for name in names} <= _NOT_CLASSES:
            raise InputError(
                f"{folder} holds {', '.join(sorted(names))}, which would be taken for classes. "
                f"Lay the images out as {_LAYOUTS}, or list them in a CSV manifest."
            )

    below: defaultdict[str, set[str]] = defaultdict(set)
    if len(tops := {leaf.levels[0] for leaf in leaves}) == 1:
        for leaf in leaves:
            if len(leaf.levels) < 3:
                return
            below[leaf.levels[1]].add(leaf.levels[2])
    if depth == 2 and len(below) >= 2 and len(set.intersection(*below.values())) >= 2:
        raise InputError(
            f"{root} is one level too high: its {', '.join(below)} look like domains, not "
            f"classes. Give {root / tops.pop()} instead."
        )
