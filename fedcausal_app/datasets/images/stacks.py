"""The images in one file: a volume's slices, a slide's tiles, a clip's frames or TIFF's pages."""

import io
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import imagecodecs
from PIL import Image

from fedcausal_app.datasets.images.feature_files import feature_tiles, is_feature_file
from fedcausal_app.datasets.images.formats import (
    DICOM_SUFFIXES,
    from_pillow,
    is_bare_dicom,
    is_dicom,
)
from fedcausal_app.datasets.images.picture import MOST_PIXELS, Part, Picture, check_size
from fedcausal_app.datasets.images.slides import SLIDE_SUFFIXES, slide_size, slide_tiles
from fedcausal_app.datasets.images.volumes import is_volume, volume_slices
from fedcausal_app.datasets.records import Case

# Files that can only be cases.
CASE_SUFFIXES = (".nii", ".nii.gz", ".h5", *SLIDE_SUFFIXES)
NAMED = -1  # the `case-depth` of cases that only a table or `layout` can tell apart
_TIFF_SUFFIXES = (".tif", ".tiff")
_Item = TypeVar("_Item")


def start_of(path: Path) -> bytes:
    """Enough of a file to tell its format. Nothing, if it cannot be read."""
    if path.is_file():  # a pipe would never answer
        with suppress(OSError), path.open("rb") as file:
            return file.read(512)
    return b""


def count_whole_cases(files: Sequence[Path]) -> float:
    """About how many of the files could not be read as one image. Only a few TIFFs are opened."""
    tiffs = [file for file in files if file.suffix.lower() in _TIFF_SUFFIXES]
    slides = [math.prod(slide_size(file) or ()) > MOST_PIXELS for file in _some_of(tiffs)]
    named = sum(file.name.lower().endswith(CASE_SUFFIXES) for file in files)
    return named + (len(tiffs) * fmean(slides) if tiffs else 0)


def case_depth_of(cases: Sequence[Case]) -> int:
    """The `case-depth` that would make these cases of their files, if nothing named them."""
    own = [{own_case(f) or str(f.parent) for f in _some_of(case.files)} for case in _some_of(cases)]
    shared = [keys for keys, case in zip(own, _some_of(cases), strict=True) if len(case.files) > 1]
    if all(len(keys) == 1 for keys in own) and len(set().union(*shared)) == len(shared):
        return 0
    for depth in range(1, min(len(file.parents) for case in cases for file in case.files) + 1):
        folders = [{file.parents[depth - 1] for file in case.files} for case in cases]
        if all(len(each) == 1 for each in folders):
            return depth if len(set().union(*folders)) == len(cases) else NAMED
    return NAMED


def common_case_depth(depths: Iterable[int]) -> int:
    """That of several sites together."""
    return min(distinct) if len(distinct := set(depths)) == 1 else NAMED


def _some_of(items: Sequence[_Item]) -> Sequence[_Item]:
    """A few neighbours, and a few from all over."""
    return [
        items[n]
        for n in sorted({*range(len(items))[:5], *range(len(items))[:: len(items) // 5 + 1]})
    ]


def own_case(path: Path) -> str:
    """What shows the case in the file itself: its path if it holds many images, or its series."""
    start = start_of(path)
    if _is_dicom(path, start):
        from fedcausal_app.datasets.images.dicom import series_of  # pydicom is slow to import

        return series_of(path) or str(path)
    is_stack = imagecodecs.tiff_check(start) and (slide_size(path) or _has_pages(path))
    return str(path) if is_stack or path.name.lower().endswith(CASE_SUFFIXES) else ""


def parts_of(path: Path, read: Callable[[Path], bytes], microns_per_pixel: float) -> list[Part]:
    """The images in a file. Empty if it is a plain image, or none at all."""
    start = start_of(path)
    if _is_dicom(path, start):
        from fedcausal_app.datasets.images.dicom import dicom_frames

        return dicom_frames(read(path), is_of_case=True)
    if is_feature_file(start):
        return feature_tiles(path)
    if is_volume(start):
        return volume_slices(path)
    is_tiff = imagecodecs.tiff_check(start)
    if (is_tiff or path.suffix.lower() in SLIDE_SUFFIXES) and slide_size(path):
        return slide_tiles(path, microns_per_pixel)
    return _pages(read(path)) if is_tiff and _has_pages(path) else []


def _is_dicom(path: Path, start: bytes) -> bool:
    return is_dicom(start) or is_bare_dicom(start) or path.suffix.lower() in DICOM_SUFFIXES


def _has_pages(path: Path) -> bool:
    """A second page of another size is only a preview."""
    import tifffile

    with suppress(Exception), tifffile.TiffFile(path) as file:  # its reader reports any damage
        return file.pages[1].shape == file.pages.first.shape
    return False


def _pages(raw: bytes) -> list[Part]:
    stack = Image.open(io.BytesIO(raw), formats=["TIFF"])

    def load(number: int) -> Picture:
        stack.seek(number)
        check_size(*stack.size)
        return from_pillow(stack)

    return [Part(f"page {n + 1}", partial(load, n)) for n in range(getattr(stack, "n_frames", 1))]
