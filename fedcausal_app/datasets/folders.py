"""Read a folder of images, whose subfolders give each image's domain, class and split."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fedcausal_app.common.names import with_example
from fedcausal_app.datasets.records import Collection, Record, check_distinct, part_of
from fedcausal_app.datasets.walk import find_images
from fedcausal_app.errors import InputError
from fedcausal_app.settings.layout import ANY

_WRAPPERS = {"images", "imgs", "kfold"}
_ANNOTATIONS = {"masks", "labels", "annotations"}  # where they lie beside `images`
_LAYOUTS = "<domain>/<class>/<image> or <class>/<image>"

_Folder = tuple[str, ...]  # the names from the root down to it
_Tree = dict[_Folder, set[str]]  # the names of each folder's subfolders


class _Leaf(NamedTuple):
    """A folder that holds images."""

    levels: tuple[str, ...]  # the folders down to it, less those that name a part or only wrap
    part: str
    images: list[Path]


def read_folder(root: Path, has_domains: bool | None = None) -> Collection:
    """List all images below a folder, as `arrange` does."""
    return arrange(root, list(find_images(root)), has_domains)


def arrange(
    root: Path, images: list[Path], has_domains: bool | None = None, layout: str | None = None
) -> Collection:
    """Label the images by their folders: as `layout` says, or as `[<domain>/]<class>/<image>`.

    If `has_domains` is unset, the top folders are domains when most images lie two or more levels
    down.
    """
    found = Collection([])
    named = layout.split("/") if layout else []
    leaves = _find_leaves(root, images, found, is_literal="split" in named or ANY in named)
    if layout:
        return _by_layout(root, leaves, named, found)
    if has_domains is None:
        shallow = sum(len(leaf.images) for leaf in leaves if len(leaf.levels) == 1)
        deep = sum(len(leaf.images) for leaf in leaves if len(leaf.levels) > 1)
        has_domains = deep > shallow
    depth = 2 if has_domains else 1
    placed = [leaf for leaf in leaves if len(leaf.levels) >= depth]
    if not placed:
        raise InputError(
            f"{root} has no images laid out as {_LAYOUTS}. "
            "Give the folder above the domains' or the classes' folders."
        )
    _check_names(root, placed, depth)
    guess = ["site", "class"][-depth:]
    _by_layout(root, leaves, guess, found)
    found.notes.append(f"The folders are read as {'/'.join(guess)}. 'layout' names other levels.")
    deeper = [leaf for leaf in placed if len(leaf.levels) > depth and len(leaf.images) > 1]
    if 2 * sum(len(leaf.images) for leaf in deeper) > len(found.records):
        text = (
            "Most images lie in folders below their class. If those are patients, set "
            f"layout={'/'.join(guess)}/group to keep each together."
        )
        found.warnings.append(with_example(text, str(deeper[0].images[0].parent)))
    return found


def _by_layout(root: Path, leaves: list[_Leaf], named: list[str], found: Collection) -> Collection:
    """Add a record for each image that lies deep enough to have a class, a site and a split."""
    for levels, part, images in leaves:
        cells = {"split": part} | dict(zip(named, levels, strict=False))
        if not cells.keys() >= set(named) - {"group", ANY}:
            found.skipped |= dict.fromkeys(map(str, images), "not in a class's folder")
        elif cells["split"] and not part_of(cells["split"]):
            raise InputError(
                f"In {images[0].parent}, {cells['split']!r} is no split. Call it train, val or "
                "test, or correct 'layout'."
            )
        else:
            names = cells["class"], cells.get("site", root.name), cells["split"]
            found.records += [Record(image, *names, cells.get("group", "")) for image in images]
    if not found.records:
        raise InputError(f"{root} has no images laid out as {'/'.join(named)}. Correct 'layout'.")
    return found


def _find_leaves(root: Path, files: list[Path], found: Collection, is_literal: bool) -> list[_Leaf]:
    """The folders that hold images. If `is_literal`, splits and wrappers count as levels too."""
    images: defaultdict[_Folder, list[Path]] = defaultdict(list)
    for image in files:
        images[image.parts[len(root.parts) : -1]].append(image)
    children = _children(images)
    if masks := [path for path in images if _is_annotation(path, children)]:
        found.ignored |= {str(one): "a mask" for path in masks for one in images[path]}
        text = "Folders beside `images` are ignored."
        found.warnings.append(with_example(text, str(root.joinpath(*masks[0]))))
        children = _children(images.keys() - set(masks))
    if is_literal:
        return [_Leaf(path, "", images[path]) for path in sorted(images.keys() - set(masks))]

    with_parts = {folder for folder in children if _holds_parts(root, folder, children)}
    part_depths = {len(folder) for folder in with_parts}
    leaves = []
    for path in images.keys() - set(masks):
        levels, part = [], ""
        for depth, name in enumerate(path):
            is_alone = len(children[path[:depth]]) == 1
            is_part_level = path[:depth] in with_parts or (is_alone and depth in part_depths)
            if part_of(name) and is_part_level:
                part = part or name  # unzipping can leave train/train
            elif not (is_alone and name.lower() in _WRAPPERS):
                levels.append(name)
        leaves.append(_Leaf(tuple(levels), part, images[path]))
    return sorted(leaves, key=lambda leaf: leaf.images[0].parts[:-1])


def _is_annotation(path: _Folder, children: _Tree) -> bool:
    """Whether it lies in a folder such as `masks` that has one such as `images` beside it."""
    return any(
        name.lower() in _ANNOTATIONS and _WRAPPERS & {n.lower() for n in children[path[:depth]]}
        for depth, name in enumerate(path)
    )


def _children(paths: Iterable[_Folder]) -> _Tree:
    children: _Tree = {}
    for path in paths:
        for depth, name in enumerate(path):
            children.setdefault(path[:depth], set()).add(name)
    return children


def _holds_parts(root: Path, folder: _Folder, children: _Tree) -> bool:
    """Whether the folder's children are splits, such as `train` and `test`.

    A lone `train` full of images is a class. So is one among `car` and `plane`.
    """
    names = children[folder]
    nested = [name for name in names if (*folder, name) in children]
    parts = [name for name in nested if part_of(name)]
    if len(parts) < len(nested) and (len(parts) > 1 or "train" in map(part_of, parts)):
        raise InputError(
            f"{root.joinpath(*folder)} has {min(set(nested) - set(parts))!r} beside "
            f"{', '.join(sorted(parts))}. Call it train, val or test, or move it out."
        )
    return len(folder) < 3 and all(map(part_of, nested or names)) and bool(nested or len(names) > 1)


def _check_names(root: Path, leaves: Sequence[_Leaf], depth: int) -> None:
    """Refuse siblings that spell one name, and a root that lies one level too high."""
    siblings: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for levels, part, _ in leaves:
        for level in range(depth):
            siblings[part, *levels[:level]].add(levels[level])
    for (part, *above), names in siblings.items():
        folder = root.joinpath(*above)
        check_distinct(names, f"{folder} ({part})" if part else str(folder))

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
