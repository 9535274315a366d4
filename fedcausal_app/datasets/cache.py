"""Decode a list of images once, into a uint8 file that all runs and processes share."""

import hashlib
import hmac
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from fedcausal_app.common.events import Job
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import Scale, Window, choose_scale, measure_scale
from fedcausal_app.datasets.decoding.deep import Deep
from fedcausal_app.datasets.decoding.picture import Picture, Remark
from fedcausal_app.datasets.fitting import to_pixels
from fedcausal_app.datasets.images import Reader, UnreadableImageError, read_file
from fedcausal_app.datasets.near_duplicates import LOOK, look_of
from fedcausal_app.datasets.records import Collage, Corrupted, Source
from fedcausal_app.datasets.types import Indices, Pixels
from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import (
    atomic,
    cache_folder,
    file_sha256,
    json_sha256,
    make_private,
    make_private_folder,
    read_json,
    secret_in,
    write_json,
)

# Raise this whenever a row would differ for the same file.
_READER_VERSION = 6
_REMARKS = list(Remark)
_ABSENT_OR_DAMAGED = (OSError, ValueError, KeyError, EOFError)


class Decoded(NamedTuple):
    """A list of images after decoding, one row for each. An unreadable image's row is black."""

    store: Pixels  # mapped from disk
    pictures: list[str]  # a hash of each row's pixels at full size: equal for duplicates
    unreadable: dict[int, str]  # row: reason
    contents: list[str]  # the `content_hash` of the very bytes that each row was made from
    scale: Scale | None  # that its deep images share
    table: NDArray[np.void]  # all the fields of `_row_type`, of which `store` is one
    entry: str  # the name of its file

    def remarks(self, rows: Indices) -> Iterator[list[Remark]]:
        """What there is to say about each of these rows."""
        for flags in self.table["remarks"][rows]:
            yield list(compress(_REMARKS, flags.tolist()))


def decode_all(
    sources: Sequence[Source], preprocessing: Preprocessing, name: str, reader: Reader | None = None
) -> Decoded:
    """Load the images from the cache, or decode them into it. A hit needs no right to write."""
    reader = reader or Reader()
    for kind in ("images", "features", "datasets"):  # an earlier release left them open
        make_private(cache_folder() / kind)
    contents = [content_hash(source) for source in sources]
    store = _store_of(contents, preprocessing, reader)
    with suppress(*_ABSENT_OR_DAMAGED):
        return _open(store, contents)
    with writing_cache(store.parent), FileLock(store.with_suffix(".lock")):
        with suppress(*_ABSENT_OR_DAMAGED):  # another process may have just made it
            return _open(store, contents)
        job = Job(f"Reading {name}", len(sources))
        contents = _build(store, sources, preprocessing, reader, job)
        return _open(_store_of(contents, preprocessing, reader), contents)


@contextmanager
def writing_cache(folder: Path) -> Iterator[None]:
    """Create a cache folder, and turn an `OSError` within the block into advice for the user."""
    try:
        make_private_folder(folder)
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


def _store_of(contents: list[str], preprocessing: Preprocessing, reader: Reader) -> Path:
    geometry = asdict(replace(preprocessing, mean=(), std=(), bgr=False))  # the model does these
    # Stored runs name their entries, so the two flags enter the key as they did in release 0.2.
    reading = asdict(reader)
    flags = reading.pop("per_image_window"), reading.pop("eight_bit_colour")
    reading = {"release": flags if any(flags) else "0.2", **reading}
    key = json_sha256([_READER_VERSION, PIL.__version__, geometry, reading, *contents])
    return path_of_entry(key)


def path_of_entry(name: str) -> Path:
    """The file of a cache entry."""
    return cache_folder() / "images" / f"{name}.npy"


def _hash_pixels(shape: tuple[int, ...], raw: bytes) -> str:
    digest = hashlib.sha256(repr(shape).encode())
    digest.update(raw)
    return digest.hexdigest()[:32]


def _open(store: Path, contents: list[str]) -> Decoded:
    index = read_json(store.with_suffix(".json"))
    pictures, unreadable, scale = index["pictures"], index["unreadable"], index["scale"]
    if index["sha256"] != json_sha256([file_sha256(store), pictures, unreadable, scale]):
        raise ValueError("damaged cache")
    mark_used(store)
    table = np.load(store, mmap_mode="r", allow_pickle=False)
    shared = Scale(*scale) if scale else None
    return Decoded(table["pixels"], pictures, dict(unreadable), contents, shared, table, store.stem)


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


def _row_type(size: int) -> np.dtype[np.void]:
    fields: list[Any] = [("pixels", "u1", (3, size, size)), ("look", LOOK), ("size", "<u4", 2)]
    return np.dtype([*fields, ("patient", "S16"), ("remarks", "?", len(_REMARKS))])


def _build(
    planned: Path, sources: Sequence[Source], preprocessing: Preprocessing, reader: Reader, job: Job
) -> list[str]:
    """Decode into the cache, and return the hashes of what was read.

    The hashes name the entry, so it is not the `planned` one if a file has changed meanwhile.
    """
    kind = _row_type(preprocessing.size)
    header = {"descr": kind.descr, "fortran_order": False, "shape": (len(sources),)}
    contents, pictures = [""] * len(sources), [""] * len(sources)
    reasons: dict[int, str] = {}
    waiting: dict[int, Window] = {}  # deep images, which are decoded again once the scale is known
    scale = None

    def decoded(row: int) -> bytes:
        source, read, cells = sources[row], _ReadOnce(), np.zeros((), kind)
        contents[row] = content_hash(source, read)
        try:
            picture = reader.load(source, read)
        except UnreadableImageError as error:
            reasons[row] = error.reason
        else:
            if not scale and (limits := reader.limits(picture)):
                waiting[row] = limits
                return cells.tobytes()
            is_file = isinstance(source, Path)
            pictures[row] = _fill(cells, picture, reader, scale, preprocessing, is_file)
        job.advance(1)
        return cells.tobytes()

    draft = planned.with_suffix(".draft")
    # Streamed, not mapped: a full disk then raises an error instead of killing the process.
    with atomic(draft, sole_writer=True) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        file.writelines(map(decoded, range(len(sources))))
        if waiting:
            scale = choose_scale(measure_scale(list(waiting.values())), reader.known)
        for row in waiting:
            file.seek(start + row * kind.itemsize)
            file.write(decoded(row))
    index = {"pictures": pictures, "unreadable": sorted(reasons.items()), "scale": scale}
    check = json_sha256([file_sha256(draft), *index.values()])
    store = draft.replace(_store_of(contents, preprocessing, reader))
    write_json(store.with_suffix(".json"), {"sha256": check, **index})
    return contents


def _fill(
    cells: NDArray[np.void],
    picture: Picture,
    reader: Reader,
    scale: Scale | None,
    preprocessing: Preprocessing,
    is_file: bool,
) -> str:
    """Fill in one row, and return the hash of the picture."""
    image, remarks = reader.show(picture, scale)
    cells["pixels"], cells["size"] = to_pixels(image, preprocessing), image.size
    if picture.patient:  # salted, or trying every id would undo the hash
        salted = hmac.new(secret_in(cache_folder() / "images"), picture.patient.encode(), "sha256")
        cells["patient"] = picture.patient[0] + salted.hexdigest()[:15]
    if is_file:  # a benchmark's arrays keep their published splits
        cells["look"] = look_of(image)
        remarks += [Remark.TWO_TONE] if image.getcolors(2) else []
    cells["remarks"] = [remark in remarks for remark in _REMARKS]
    return hash_of_picture(picture, image)


def hash_of_picture(picture: Picture, image: Image.Image) -> str:
    """A hash of a picture's pixels at full size, given the `image` that the reader shows of it."""
    if isinstance(picture.image, Deep):  # whatever the site's window
        return _hash_pixels(image.size, picture.image.values.astype(np.float32).tobytes())
    return _hash_pixels(image.size, image.tobytes())
