"""Find image files, and pass over what operating systems and notebooks leave beside them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedcausal_app.datasets.images import FOREIGN_SUFFIXES, SUFFIXES
from fedcausal_app.errors import InputError
from fedcausal_app.storage import user_path

DEEPEST = 32
_LISTED_SUFFIXES = SUFFIXES | FOREIGN_SUFFIXES
_LITTER = {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found"}
_LITTER |= {"system volume information"}


def find_images(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every image below, in a fixed order. Links are followed, unless they lead in a circle."""
    real = folder.resolve()
    if real in ancestors:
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
        if name.startswith((".", "~$")) or name.lower() in _LITTER:
            continue
        if is_folder:
            yield from find_images(folder / name, (*ancestors, real))
        elif os.path.splitext(name)[1].lower() in _LISTED_SUFFIXES:
            yield folder / name


def expand_folders(paths: Iterable[Path]) -> list[Path]:
    """The given files, and the images in the given folders."""
    images = []
    for given in paths:
        path = user_path(given)
        if not path.exists():
            raise InputError(f"There is no file or folder {path}. Check the path.")
        found = list(find_images(path)) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} has no images. Give a folder of JPEG, PNG or TIFF files.")
        images += found
    return images
