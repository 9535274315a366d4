"""A slide's features, in HDF5 as TRIDENT writes them: `features`, and perhaps their `coords`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedcausal_app.common.names import FEATURE_FILES
from fedcausal_app.datasets.images.picture import DecodingError, Part, Picture, needs_extra

_HDF5 = b"\x89HDF"
_MOST_TILES, _WIDEST = 2**20, 8192


def is_feature_file(start: bytes) -> bool:
    """Whether a file starts as HDF5 does."""
    return start.startswith(_HDF5)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    h5py = needs_extra("h5py")

    def array(file: Any, name: str) -> Any:
        """Only one that lies in this file: HDF5 can also point into any other."""
        is_here = isinstance(file.get(name, getlink=True), h5py.HardLink)
        is_array = is_here and isinstance(found := file[name], h5py.Dataset) and found.ndim == 2
        return found if is_array and not (found.is_virtual or found.external) else None

    with h5py.File(path, "r") as file:
        features = array(file, "features")
        if features is None or not (
            0 < len(features) <= _MOST_TILES and 0 < features.shape[1] <= _WIDEST
        ):
            raise DecodingError("an HDF5 file without `features` as (tile, feature)")
        coords = array(file, "coords")
        yield features, coords if coords and coords.shape == (len(features), 2) else None


def encoder_of(path: Path) -> str:
    """The backbone's name for such files, with their encoder and width: `features/uni_v1/1024`."""
    with _opened(path) as (features, _):
        name = re.sub(r"[^\w.-]", "", str(features.attrs.get("encoder", "")), flags=re.ASCII)
        return f"{FEATURE_FILES}/{name[:40] or 'unknown'}/{features.shape[1]}"


def feature_tiles(path: Path) -> list[Part]:
    """The tiles' names and places. Their pictures are blank, since the file has none."""
    blank = Picture(Image.new("RGB", (8, 8), "lightgrey"))
    with _opened(path) as (features, coords):
        if coords is None:
            return [Part(f"tile {number + 1}", lambda: blank) for number in range(len(features))]
        corners = np.asarray(coords, np.int64)
    steps = np.concatenate([np.diff(np.unique(axis)) for axis in corners.T])
    cells = (corners - corners.min(axis=0)) // max(int(np.median(steps)) if len(steps) else 1, 1)
    return [
        Part(f"x={x} y={y}", lambda: blank, tuple(cell))
        for (x, y), cell in zip(corners.tolist(), cells.tolist(), strict=True)
    ]


def feature_batches(path: Path, size: int) -> Iterator[NDArray[np.float32]]:
    """The features, as (tile, feature), `size` tiles at a time."""
    with _opened(path) as (features, _):
        for start in range(0, len(features), size):
            if not np.isfinite(batch := features[start : start + size].astype(np.float32)).all():
                raise DecodingError("features that are not finite")
            yield batch
