"""The ten-class grey images that the coloured benchmarks are painted from."""

import gzip
import os
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedcausal_app.datasets.partitions import hold_out
from fedcausal_app.datasets.types import Indices, Pixels
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.storage import user_path

GreySet = tuple[Pixels, Indices]  # (N, height, width) images, and each one's kind from 0 to 9

_IDX_FILES = [
    f"{part}-{content}-ubyte"
    for part in ("train", "t10k")
    for content in ("images-idx3", "labels-idx1")
]


def read_grey(source: Mapping[str, Any]) -> tuple[GreySet, GreySet]:
    """The training and test images that a card's `source` describes."""
    if source["reader"] == "scikit-learn":
        return _bundled_digits(float(source["test-share"]))
    train_images, train_kinds, test_images, test_kinds = map(_read_idx, _find_idx(source))
    if len(train_images) != len(train_kinds) or len(test_images) != len(test_kinds):
        raise InputError(
            f"The image and label files of {source['folders'][0]} differ in length. "
            f"Download them again from {source['url']}."
        )
    return (train_images, train_kinds.astype(np.int64)), (test_images, test_kinds.astype(np.int64))


def _bundled_digits(test_share: float) -> tuple[GreySet, GreySet]:
    from sklearn.datasets import load_digits

    values, kinds = load_digits(return_X_y=True)
    images = np.rint(values.reshape(-1, 8, 8) * 255 / 16).astype(np.uint8)
    # The same test images for every seed, as with a dataset that has an official split.
    train, test = hold_out(kinds, test_share, np.random.default_rng(0))
    return (images[train], kinds[train]), (images[test], kinds[test])


def _find_idx(source: Mapping[str, Any]) -> list[Path]:
    root = user_path(os.environ.get("FEDCAUSAL_DATA") or "~/.local/share/fedcausal")
    for folder in source["folders"]:
        plain = [root / folder / name for name in _IDX_FILES]
        paths = [path if path.is_file() else path.with_suffix(".gz") for path in plain]
        if all(path.is_file() for path in paths):
            return paths
    raise InputError(
        f"The images are not in {root / source['folders'][0]}. Put {', '.join(_IDX_FILES)} there "
        f"(plain or .gz, from {source['url']}), or set FEDCAUSAL_DATA to the folder that holds "
        f"{source['folders'][0]}."
    )


def _read_idx(path: Path) -> Pixels:
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        rank = 3 if "idx3" in path.name else 1
        magic, *shape = struct.unpack_from(f">{1 + rank}I", raw)
        if magic != 0x800 + rank:
            raise ValueError("not an idx file of bytes")
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"Cannot read {path} ({one_line(error)}). Download it again.") from error
