"""Decode a list of images once, into a uint8 file that all runs and processes share."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
from filelock import FileLock

from fedcausal_app.datasets.images import UnreadableImageError, open_image, to_pixels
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
_READER_VERSION = 3


class Decoded(NamedTuple):
    store: Pixels  # mapped from disk
    pictures: list[str]  # a hash of each row's pixels at full size: equal for duplicates
    unreadable: dict[int, str]  # row: reason


def decode_all(sources: Sequence[Source], preprocessing: Preprocessing, name: str) -> Decoded:
    store = cache_folder() / "images" / f"{_key(sources, preprocessing)}.npy"
    with writing_cache(store.parent), FileLock(store.with_suffix(".lock")):
        try:
            return _open(store)
        except (OSError, ValueError, KeyError, EOFError):  # absent or damaged
            _build(store, sources, preprocessing, Job(f"Reading {name}", len(sources)))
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


def _key(sources: Sequence[Source], preprocessing: Preprocessing) -> str:
    geometry = asdict(replace(preprocessing, mean=(), std=(), bgr=False))  # the model does these
    return json_sha256([_READER_VERSION, PIL.__version__, geometry, *map(content_hash, sources)])


def content_hash(source: Source) -> str:
    if isinstance(source, Collage):
        return "".join(map(content_hash, source))
    if isinstance(source, Corrupted):
        return f"{content_hash(source.picture)} {source.corruption} {source.severity}"
    if not isinstance(source, Path):
        return _hash_pixels(source.shape, source.tobytes())
    try:
        return file_sha256(source) if source.is_file() else "absent"
    except OSError:
        return "unreadable"


def _hash_pixels(shape: tuple[int, ...], raw: bytes) -> str:
    digest = hashlib.sha256(repr(shape).encode())
    digest.update(raw)
    return digest.hexdigest()[:32]


def _open(store: Path) -> Decoded:
    index = read_json(store.with_suffix(".json"))
    pictures, unreadable = index["pictures"], index["unreadable"]
    if index["sha256"] != json_sha256([file_sha256(store), pictures, unreadable]):
        raise ValueError("damaged cache")
    return Decoded(np.load(store, mmap_mode="r", allow_pickle=False), pictures, dict(unreadable))


def _build(store: Path, sources: Sequence[Source], preprocessing: Preprocessing, job: Job) -> None:
    shape = (3, preprocessing.size, preprocessing.size)
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(sources), *shape)}
    pictures, unreadable = [], []
    # Streamed, not mapped: a full disk then raises an error instead of killing the process.
    with atomic(store, sole_writer=True) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for row, source in enumerate(sources):
            try:
                picture = open_image(source)
                pictures.append(_hash_pixels(picture.size, picture.tobytes()))
                file.write(to_pixels(picture, preprocessing).tobytes())
            except UnreadableImageError as error:
                pictures.append("")
                unreadable.append((row, error.reason))
                file.write(np.zeros(shape, np.uint8).tobytes())
            job.advance(1)
    check = json_sha256([file_sha256(store), pictures, unreadable])
    index = {"sha256": check, "pictures": pictures, "unreadable": unreadable}
    write_json(store.with_suffix(".json"), index)
