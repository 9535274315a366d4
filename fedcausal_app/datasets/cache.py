"""Decode a list of images once, into a uint8 file that all runs and processes share."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import PIL
from filelock import FileLock

from fedcausal_app.datasets.images import UnreadableImageError, read_image
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.storage import atomic, cache_folder, file_sha256, read_json, write_json

# Raise this whenever `read_image` gives other pixels for the same file.
_READER_VERSION = 1


def decode_all(
    paths: Sequence[Path], preprocessing: Preprocessing
) -> tuple[Pixels, dict[int, str]]:
    """The images, mapped from disk, and the reason for each row that could not be read."""
    store = cache_folder() / "images" / f"{_key(paths, preprocessing)}.npy"
    with writing_cache(store.parent), FileLock(store.with_suffix(".lock")):
        try:
            return _open(store)
        except (OSError, ValueError, KeyError, EOFError):  # absent or damaged
            _build(store, paths, preprocessing)
            return _open(store)


@contextmanager
def writing_cache(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {folder}: {error.strerror}. "
            "Set FEDCAUSAL_CACHE to a writable folder with free space."
        ) from error


def _key(paths: Sequence[Path], preprocessing: Preprocessing) -> str:
    geometry = asdict(replace(preprocessing, mean=(), std=()))  # the model normalises
    digest = hashlib.sha256(json.dumps([_READER_VERSION, PIL.__version__, geometry]).encode())
    for path in paths:
        try:
            digest.update(file_sha256(path).encode())
        except OSError:
            digest.update(b"unreadable")
    return digest.hexdigest()


def _open(store: Path) -> tuple[Pixels, dict[int, str]]:
    index = read_json(store.with_suffix(".json"))
    if index["sha256"] != file_sha256(store):
        raise ValueError("damaged cache")
    unreadable = {int(row): reason for row, reason in index["unreadable"].items()}
    return np.load(store, mmap_mode="r", allow_pickle=False), unreadable


def _build(store: Path, paths: Sequence[Path], preprocessing: Preprocessing) -> None:
    shape = (3, preprocessing.size, preprocessing.size)
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(paths), *shape)}
    unreadable = {}
    # Streamed, not mapped: a full disk then raises an error instead of killing the process.
    with atomic(store, sole_writer=True) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for row, path in enumerate(paths):
            try:
                pixels = read_image(path, preprocessing)
            except UnreadableImageError as error:
                unreadable[row] = error.reason
                pixels = np.zeros(shape, dtype=np.uint8)
            file.write(pixels.tobytes())
    write_json(store.with_suffix(".json"), {"sha256": file_sha256(store), "unreadable": unreadable})
