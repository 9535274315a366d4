"""Find the images below a folder, and read their domain, class and split from the subfolders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fedcausal_app.common.names import set_flag, with_example
from fedcausal_app.datasets.images.formats import is_bare_dicom, is_dicom
from fedcausal_app.datasets.images.reader import FOREIGN_SUFFIXES, SUFFIXES
from fedcausal_app.datasets.images.stacks import CASE_SUFFIXES, start_of
from fedcausal_app.datasets.listing.patients import PERSON_NAME
from fedcausal_app.datasets.records import Collection, Record, check_distinct, part_of
from fedcausal_app.errors import DataError, InputError
from fedcausal_app.settings.listing import ANY

DEEPEST = 32
NO_IMAGE, EMPTY, LITTER = "not an image", "a folder without images", "hidden, or a system's own"
NO_CLASS = "not in a class's folder"
_LISTED_SUFFIXES = SUFFIXES | FOREIGN_SUFFIXES
_LITTER = {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found"}
_LITTER |= {"system volume information", "thumbs.db", "desktop.ini", "dicomdir"}
_MASK = r"(?:masks?|segmentations?|seg|gt|ground[ _-]?truth|superpixels|annotations?|labels?)"
_IMAGE = r"(?:images?|img)"
_MASK_WORD, _IMAGE_WORD = (
    re.compile(rf"[ _.-]{word}(?:[ _.-]?\d{{1,2}})?$|^{word}[ _.-]|[ _.-]{word}(?=[ _.-])")
    for word in (_MASK, _IMAGE)
)
_WRAPPERS = {"images", "imgs", "kfold"}
_ANNOTATIONS = {"masks", "labels", "annotations"}  # where they lie beside `images`
_MANY = 20  # folders, which are too many to be sites
_LAYOUTS = "<domain>/<class>/<image> or <class>/<image>"

_Folder = tuple[str, ...]  # the names from the root down to it
_Tree = dict[_Folder, set[str]]  # the names of each folder's subfolders


def find_images(
    folder: Path,
    ignored: dict[str, str] | None = None,
    ancestors: tuple[Path, ...] = (),
    with_cases: bool = False,
) -> Iterator[Path]:
    """Every image below, in a fixed order. Links are followed, unless they lead in a circle.

    Each file and folder that is passed over is added to `ignored`, with the reason. Volumes,
    slides and feature files count only `with_cases`.
    """
    ignored = {} if ignored is None else ignored
    real = folder.resolve()
    if real in ancestors:
        ignored[str(folder)] = "a link that leads in a circle"
        return
    if len(ancestors) > DEEPEST:
        raise InputError(f"{folder} lies over {DEEPEST} folders deep. Move its images up.")
    try:
        with os.scandir(folder) as scan:
            entries = sorted(
                (e.name, os.path.isdir(e) if e.is_symlink() else e.is_dir()) for e in scan
            )
    except OSError as error:
        raise InputError(
            f"Cannot open the folder {folder}: {error.strerror}. Check the path."
        ) from None
    for name, is_folder in entries:
        path = folder / name
        if name.startswith((".", "~$")) or name.lower() in _LITTER:
            ignored[str(path)] = LITTER
        elif is_folder:
            images = find_images(path, ignored, (*ancestors, real), with_cases)
            if first := next(images, None):
                yield first
                yield from images
            else:
                ignored.setdefault(str(path), EMPTY)
        elif (
            os.path.splitext(name)[1].lower() in _LISTED_SUFFIXES
            or _is_dicom_file(path)
            or (with_cases and name.lower().endswith(CASE_SUFFIXES))
        ):
            yield path
        else:
            ignored[str(path)] = NO_IMAGE


def _is_dicom_file(path: Path) -> bool:
    """Scanners name these files without a suffix, or by a number full of dots."""
    return is_dicom(start := start_of(path)) or is_bare_dicom(start)


def is_mask_folder(name: str) -> bool:
    """Whether a folder's name says that it holds masks."""
    return bool(re.fullmatch(_MASK, name.lower()))


def find_masks(images: Sequence[Path]) -> dict[Path, Path]:
    """Each mask, with its image: `x_mask.png` or `masks/x.png` beside `x.png`.

    A name alone is not enough, since people also photograph face masks.
    """
    suspects = []
    for image in images:
        stem = image.stem.lower()
        plain = _MASK_WORD.sub("", stem, count=1)
        if plain != stem:
            suspects.append((image, (image.parent, plain)))
        if is_mask_folder(image.parent.name):
            suspects.append((image, (image.parent.parent, plain)))
    volumes = _masks_among_volumes(images)
    if not suspects:
        return volumes
    originals = {}
    for image in images:
        stem = image.stem.lower()
        for key in (stem, _IMAGE_WORD.sub("", stem, count=1)):
            originals[image.parent, key] = image
    return volumes | {mask: originals[key] for mask, key in suspects if key in originals}


def _masks_among_volumes(files: Sequence[Path]) -> dict[Path, Path]:
    """A volume such as `x_seg.nii.gz` is a mask beside any other, such as `x_flair.nii.gz`."""
    volumes = [file for file in files if file.name.lower().endswith((".nii", ".nii.gz"))]
    masks = {v for v in volumes if re.search(rf"(^|[ _.-]){_MASK}\.nii", v.name.lower())}
    scans = {volume.parent: volume for volume in volumes if volume not in masks}
    return {mask: scans[mask.parent] for mask in sorted(masks) if mask.parent in scans}


def without_masks(images: Sequence[Path]) -> list[Path]:
    """The images, less those that are masks of others among them."""
    masks = find_masks(images)
    return [image for image in images if image not in masks]


class _Leaf(NamedTuple):
    """A folder that holds images."""

    levels: tuple[str, ...]  # the folders down to it, less those that name a part or only wrap
    part: str
    images: list[Path]


def arrange(
    root: Path,
    images: list[Path],
    has_domains: bool | None = None,
    layout: str | None = None,
    classes: Sequence[str] = (),
) -> Collection:
    """Label the images by their folders: as `layout` says, or as `[<domain>/]<class>/<image>`.

    If `has_domains` is unset, the top folders are domains when most images lie two or more levels
    down. Folders that look like patients' are taken for neither, unless they are agreed `classes`.
    """
    listed = Collection([])
    named = layout.split("/") if layout else []
    leaves = _find_leaves(root, images, listed, is_literal="split" in named or ANY in named)
    if layout:
        return _by_layout(root, leaves, named, listed)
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
    _check_no_patients(root, placed, depth, classes)
    guess = ["site", "class"][-depth:]
    _by_layout(root, leaves, guess, listed)
    listed.layout = "/".join(guess)
    listed.notes.append(f"The folders are read as {listed.layout}. 'layout' names other levels.")
    return listed


def _by_layout(root: Path, leaves: list[_Leaf], named: list[str], listed: Collection) -> Collection:
    """Add a record for each image that lies deep enough to have a class, a site and a split."""
    for levels, part, images in leaves:
        cells = {"split": part} | dict(zip(named, levels, strict=False))
        if not cells.keys() >= set(named) - {"group", "case", ANY}:
            listed.skipped |= dict.fromkeys(map(str, images), NO_CLASS)
        elif cells["split"] and not part_of(cells["split"]):
            raise InputError(
                f"In {images[0].parent}, {cells['split']!r} is no split. Call it train, val or "
                "test, or correct 'layout'."
            )
        else:
            names = cells.get("class", ""), cells.get("site", root.name), cells["split"]
            # Where the folders end above that level, each file says which case it is of.
            folder = images[0].parents[max(len(levels) - len(named), 0)]
            case = str(folder) if "case" in cells else ""
            listed.records += [
                Record(path, *names, cells.get("group", ""), case) for path in images
            ]
    if not listed.records:
        raise InputError(f"{root} has no images laid out as {'/'.join(named)}. Correct 'layout'.")
    return listed


def _find_leaves(
    root: Path, files: list[Path], listed: Collection, is_literal: bool
) -> list[_Leaf]:
    """The folders that hold images. If `is_literal`, splits and wrappers count as levels too."""
    images: defaultdict[_Folder, list[Path]] = defaultdict(list)
    for image in files:
        images[image.parts[len(root.parts) : -1]].append(image)
    children = _children(images)
    if masks := [path for path in images if _is_annotation(path, children)]:
        listed.ignored |= {str(mask): "a mask" for path in masks for mask in images[path]}
        text = "Folders beside `images` are ignored."
        listed.warnings.append(with_example(text, str(root.joinpath(*masks[0]))))
    paths = sorted(images.keys() - set(masks))
    if is_literal:
        return [_Leaf(path, "", images[path]) for path in paths]
    children = _children(paths)
    with_parts = {folder for folder in children if _holds_parts(root, folder, children)}
    part_depths = {len(folder) for folder in with_parts}
    leaves = []
    for path in paths:
        levels, part = [], ""
        for depth, name in enumerate(path):
            is_alone = len(children[path[:depth]]) == 1
            is_part_level = path[:depth] in with_parts or (is_alone and depth in part_depths)
            if part_of(name) and is_part_level:
                part = part or name  # unzipping can leave train/train
            elif not (is_alone and name.lower() in _WRAPPERS):
                levels.append(name)
        leaves.append(_Leaf(tuple(levels), part, images[path]))
    return leaves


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


def _check_no_patients(
    root: Path, leaves: Sequence[_Leaf], depth: int, classes: Sequence[str]
) -> None:
    """Refuse patients' folders where the sites or the classes would be, and offer a layout."""
    levels = [
        {leaf.levels[level] for leaf in leaves if level < len(leaf.levels)}
        for level in range(max(len(leaf.levels) for leaf in leaves))
    ]

    def are_patients(level: int) -> bool:
        names = levels[level] - set(classes)
        if len(names) > 1 and 2 * sum(bool(PERSON_NAME.fullmatch(n)) for n in names) > len(names):
            return True
        # Many numbered folders, with the same few names below them, or each at one "site" alone.
        has_few_below = any(1 < len(below) <= len(names) / 5 for below in levels[level + 1 :])
        homes = {leaf.levels[: level + 1] for leaf in leaves if level < len(leaf.levels)}
        is_alone = level and len(levels[level - 1]) > 1 and len(homes) == len(levels[level])
        are_numbered = len(names) >= _MANY and all(re.search(r"\d", name) for name in names)
        return bool(are_numbered and (has_few_below or is_alone))

    if (level := next(filter(are_patients, range(depth)), None)) is None:
        return
    above = ["site"] * level if depth == 2 else []
    others = [n for n in range(len(levels)) if len(levels[n]) > 1 and not are_patients(n)]
    if below := [n for n in others if n > level]:
        named = [*above, "group", *[ANY] * (below[0] - level - 1), "class"]
    elif level:
        named = ["class", "group"]
    else:
        named = []
    kind = "classes" if level == depth - 1 else "sites"
    fix = f"Say so with {set_flag('layout', '/'.join(named))}" if named else "Give a label file"
    as_they_are = "/".join(["site", "class"][-depth:])
    text = (
        f"The folders in {root} that would be its {kind} look like patients'. {fix}. If they are "
        f"{kind}, set layout={as_they_are}."
    )
    raise DataError(with_example(text, min(levels[level])), "Its folders' layout is unclear.")
