"""Decode a list of images once, into a uint8 file that all runs and processes share."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
from filelock import FileLock

from fedcausal_app.datasets.images import UnreadableImageError, open_image, read_file, to_pixels
from fedcausal_app.datasets.records import Collage, Corrupted, Source
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError
from fedcausal_app.events import Job
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.storage import (
    atomic,
    cache_folder,
    file_sha256,
    json_sha256,
    read_json,
    write_json,
)

# Raise this whenever `read_image` gives other pixels for the same file.
_READER_VERSION = 4
_ABSENT_OR_DAMAGED = (OSError, ValueError, KeyError, EOFError)


class Decoded(NamedTuple):
    """A list of images after decoding, one row for each. An unreadable image's row is black."""

    store: Pixels  # mapped from disk
    pictures: list[str]  # a hash of each row's pixels at full size: equal for duplicates
    unreadable: dict[int, str]  # row: reason
    contents: list[str]  # the `content_hash` of the very bytes that each row was made from


def decode_all(sources: Sequence[Source], preprocessing: Preprocessing, name: str) -> Decoded:
    """Load the images from the cache, or decode them into it. A hit needs no right to write."""
    contents = [content_hash(source) for source in sources]
    store = _store_of(contents, preprocessing)
    with suppress(*_ABSENT_OR_DAMAGED):
        return _open(store, contents)
    with writing_cache(store.parent), FileLock(store.with_suffix(".lock")):
        with suppress(*_ABSENT_OR_DAMAGED):  # another process may have just made it
            return _open(store, contents)
        contents = _build(store, sources, preprocessing, Job(f"Reading {name}", len(sources)))
        return _open(_store_of(contents, preprocessing), contents)


@contextmanager
def writing_cache(folder: Path) -> Iterator[None]:
    """Create a cache folder, and turn an `OSError` within the block into advice for the user."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {folder}: {error.strerror}. Set FEDCAUSAL_CACHE to a "
            "writable folder with free space, or trim it with `fedcausal cache`."
        ) from error


def mark_used(path: Path) -> None:
    """Note that a cache file was just used, so that trimming removes others first."""
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)


def content_hash(source: Source, read: Callable[[Path], bytes] = read_file) -> str:
    """A hash of an image's bytes, without decoding it.

    For a file that cannot be read it is the reason instead, so it changes once the file can be
    read.
    """
    if isinstance(source, Collage):
        return "".join(content_hash(path, read) for path in source)
    if isinstance(source, Corrupted):
        return f"{content_hash(source.picture, read)} {source.corruption} {source.severity}"
    if not isinstance(source, Path):
        return _hash_pixels(source.shape, source.tobytes())
    try:
        return hashlib.sha256(read(source)).hexdigest()
    except UnreadableImageError as error:
        return "absent" if error.reason == "no such file" else error.reason


def _store_of(contents: list[str], preprocessing: Preprocessing) -> Path:
    geometry = asdict(replace(preprocessing, mean=(), std=(), bgr=False))  # the model does these
    key = json_sha256([_READER_VERSION, PIL.__version__, geometry, *contents])
    return cache_folder() / "images" / f"{key}.npy"


def _hash_pixels(shape: tuple[int, ...], raw: bytes) -> str:
    digest = hashlib.sha256(repr(shape).encode())
    digest.update(raw)
    return digest.hexdigest()[:32]


def _open(store: Path, contents: list[str]) -> Decoded:
    index = read_json(store.with_suffix(".json"))
    pictures, unreadable = index["pictures"], index["unreadable"]
    if index["sha256"] != json_sha256([file_sha256(store), pictures, unreadable]):
        raise ValueError("damaged cache")
    mark_used(store)
    pixels = np.load(store, mmap_mode="r", allow_pickle=False)
    return Decoded(pixels, pictures, dict(unreadable), contents)


class _ReadOnce:
    """Reads each file once, so that hashing and decoding see the same bytes, or the same error."""

    def __init__(self) -> None:
        self._found: dict[Path, bytes | UnreadableImageError] = {}

    def __call__(self, path: Path) -> bytes:
        if path not in self._found:
            try:
                self._found[path] = read_file(path)
            except UnreadableImageError as error:
                self._found[path] = error
        if isinstance(found := self._found[path], UnreadableImageError):
            raise found
        return found


def _build(
    planned: Path, sources: Sequence[Source], preprocessing: Preprocessing, job: Job
) -> list[str]:
    """Decode into the cache, and return the hashes of what was read.

    The hashes name the entry, so it is not the `planned` one if a file has changed meanwhile.
    """
    shape = (3, preprocessing.size, preprocessing.size)
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(sources), *shape)}
    contents, pictures, unreadable = [], [], []
    draft = planned.with_suffix(".draft")
    # Streamed, not mapped: a full disk then raises an error instead of killing the process.
    with atomic(draft, sole_writer=True) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for row, source in enumerate(sources):
            read = _ReadOnce()
            contents.append(content_hash(source, read))
            try:
                picture = open_image(source, read)
                pictures.append(_hash_pixels(picture.size, picture.tobytes()))
                file.write(to_pixels(picture, preprocessing).tobytes())
            except UnreadableImageError as error:
                pictures.append("")
                unreadable.append((row, error.reason))
                file.write(np.zeros(shape, np.uint8).tobytes())
            job.advance(1)
    check = json_sha256([file_sha256(draft), pictures, unreadable])
    store = draft.replace(_store_of(contents, preprocessing))
    index = {"sha256": check, "pictures": pictures, "unreadable": unreadable}
    write_json(store.with_suffix(".json"), index)
    return contents
