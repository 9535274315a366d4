"""Find image files, and account for all else that lies among them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fedcausal_app.datasets.decoding.formats import DICOM_MARK
from fedcausal_app.datasets.images import FOREIGN_SUFFIXES, SUFFIXES
from fedcausal_app.errors import InputError

DEEPEST = 32
NO_IMAGE, EMPTY, LITTER = "not an image", "a folder without images", "hidden, or a system's own"
_LISTED_SUFFIXES = SUFFIXES | FOREIGN_SUFFIXES
_LITTER = {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found"}
_LITTER |= {"system volume information", "thumbs.db", "desktop.ini", "dicomdir"}


def find_images(
    folder: Path, ignored: dict[str, str] | None = None, ancestors: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Every image below, in a fixed order. Links are followed, unless they lead in a circle.

    Each file and folder that is passed over is added to `ignored`, with the reason.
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
            images = find_images(path, ignored, (*ancestors, real))
            if first := next(images, None):
                yield first
                yield from images
            else:
                ignored.setdefault(str(path), EMPTY)
        elif os.path.splitext(name)[1].lower() in _LISTED_SUFFIXES or _is_dicom(path):
            yield path
        else:
            ignored[str(path)] = NO_IMAGE


def _is_dicom(path: Path) -> bool:
    """Scanners name these files without a suffix, or by a number full of dots."""
    place, mark = DICOM_MARK
    with suppress(OSError):
        if path.is_file():  # a pipe would never answer
            with path.open("rb") as file:
                return file.read(place.stop)[place] == mark
    return False
