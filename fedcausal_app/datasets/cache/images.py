"""Decode a list of images once, into a uint8 file that all runs and processes share."""

import hmac
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL
from filelock import FileLock
from numpy.typing import NDArray

from fedcausal_app.common.events import Job
from fedcausal_app.common.names import counted, name_key, set_flag, some_of, with_example
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import Scale, Window, choose_scale, measure_scale, spell_window
from fedcausal_app.datasets.groups import join_by_group, with_dicom_groups
from fedcausal_app.datasets.images.case_images import CaseImages
from fedcausal_app.datasets.images.near_duplicates import THUMBNAIL, thumbnail_of
from fedcausal_app.datasets.images.picture import LOCALIZER, Remark, Remarks
from fedcausal_app.datasets.images.reader import (
    Reader,
    UnreadableImageError,
    content_hash,
    hash_of_picture,
    read_file,
)
from fedcausal_app.datasets.images.resize import to_pixels
from fedcausal_app.datasets.images.stacks import case_depth_of
from fedcausal_app.datasets.listing.snapshot import check_contents
from fedcausal_app.datasets.records import (
    IGNORE,
    Case,
    ImageSource,
    Record,
    classes_of,
    describe,
    number_labels,
)
from fedcausal_app.datasets.types import Indices, Pixels, Split
from fedcausal_app.errors import DataError
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.stored import files
from fedcausal_app.stored.cache import mark_used, writing_cache

# Raise this whenever a row would differ for the same file.
_READER_VERSION = 7
_ABSENT_OR_DAMAGED = (OSError, ValueError, KeyError, EOFError)


class Decoded(NamedTuple):
    """A list of images after decoding, one row for each. An unreadable image's row is black."""

    table: NDArray[np.void]  # mapped from disk. `_build` has its fields
    pictures: list[str]  # a hash of each row's pixels at full size: equal for duplicates
    unreadable: dict[int, str]  # row: reason
    contents: list[str]  # the `content_hash` of the very bytes that each row was made from
    scale: Scale | None  # that its deep images share
    entry: str  # the name of its file

    @property
    def store(self) -> Pixels:
        """The pixels, as (image, 3, size, size)."""
        return self.table["pixels"]


def decode_all(
    sources: Sequence[ImageSource], preprocessing: Preprocessing, name: str, reader: Reader
) -> Decoded:
    """Load the images from the cache, or decode them into it. A hit needs no right to write."""
    for kind in ("images", "features", "datasets"):  # an older cache may be open to other users
        files.make_private(files.cache_folder() / kind)
    contents = [content_hash(source) for source in sources]
    path = _path_of(contents, preprocessing, reader)
    with suppress(*_ABSENT_OR_DAMAGED):
        return _open(path, contents)
    with writing_cache(path.parent), FileLock(path.with_suffix(".lock")):
        with suppress(*_ABSENT_OR_DAMAGED):  # another process may have just made it
            return _open(path, contents)
        job = Job(f"Reading {name}", len(sources))
        return _open(*_build(path, sources, preprocessing, reader, job))


def path_of_entry(name: str) -> Path:
    """The file of a cache entry."""
    return files.cache_folder() / "images" / f"{name}.npy"


def _path_of(contents: list[str], preprocessing: Preprocessing, reader: Reader) -> Path:
    geometry = asdict(replace(preprocessing, mean=(), std=(), bgr=False))  # the model does these
    key = [_READER_VERSION, PIL.__version__, geometry, asdict(reader), *contents]
    return path_of_entry(files.json_sha256(key))


def _open(path: Path, contents: list[str]) -> Decoded:
    index = files.read_json(path.with_suffix(".json"))
    pictures, unreadable, scale = index["pictures"], index["unreadable"], index["scale"]
    if index["sha256"] != files.json_sha256([files.file_sha256(path), pictures, unreadable, scale]):
        raise ValueError("damaged cache")
    mark_used(path)
    table = np.load(path, mmap_mode="r", allow_pickle=False)
    return Decoded(table, pictures, dict(unreadable), contents, scale and Scale(*scale), path.stem)


class _ReadOnce(dict[Path, bytes | UnreadableImageError]):
    """Reads each file once, so that hashing and decoding see the same bytes, or the same error."""

    def __call__(self, path: Path) -> bytes:
        if path not in self:
            try:
                self[path] = read_file(path)
            except UnreadableImageError as error:
                self[path] = error
        if isinstance(outcome := self[path], UnreadableImageError):
            raise outcome
        return outcome


def _build(
    planned: Path,
    sources: Sequence[ImageSource],
    preprocessing: Preprocessing,
    reader: Reader,
    job: Job,
) -> tuple[Path, list[str]]:
    """Decode into the cache, and return the entry and the hashes of what was read.

    The hashes name the entry, so it is not the `planned` one if a file has changed meanwhile.
    """
    size = preprocessing.size
    fields: list[Any] = [("pixels", "u1", (3, size, size)), ("look", THUMBNAIL), ("size", "<u4", 2)]
    row_type = np.dtype([*fields, ("ids", "S16", 3), ("remarks", "?", len(Remark))])
    contents, pictures = [""] * len(sources), [""] * len(sources)
    reasons: dict[int, str] = {}
    waiting: dict[int, Window] = {}  # deep images, which are decoded again once the scale is known

    def decode_row(row: int, scale: Scale | None = None) -> bytes:
        source, read, cells = sources[row], _ReadOnce(), np.zeros((), row_type)
        contents[row] = content_hash(source, read)
        try:
            picture = reader.load(source, read)
        except UnreadableImageError as error:
            reasons[row] = error.reason
            job.advance(1)
            return cells.tobytes()
        if not scale and (limits := reader.limits(picture)):
            waiting[row] = limits
            return cells.tobytes()
        image, remarks = reader.render(picture, scale)
        pictures[row] = hash_of_picture(picture, image)
        cells["pixels"], cells["size"] = to_pixels(image, preprocessing), image.size
        for place, hashed in enumerate(picture.ids):
            if hashed:  # salted, or trying every id would undo the hash
                salted = hmac.new(files.secret_in(planned.parent), hashed.encode(), "sha256")
                cells["ids"][place] = hashed[0] + salted.hexdigest()[:15]
        if isinstance(source, Path):  # a benchmark's arrays keep their published splits
            cells["look"] = thumbnail_of(image)
            remarks += [Remark.TWO_TONE] if image.getcolors(2) else []
        cells["remarks"] = [remark in remarks for remark in Remark]
        job.advance(1)
        return cells.tobytes()

    draft, scale = planned.with_suffix(".draft"), None
    # Streamed, not mapped: a full disk then raises an error instead of killing the process.
    with files.atomic(draft, sole_writer=True) as scratch, scratch.open("wb") as file:
        header = {"descr": row_type.descr, "fortran_order": False, "shape": (len(sources),)}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        file.writelines(map(decode_row, range(len(sources))))
        if waiting:
            scale = choose_scale(measure_scale(list(waiting.values())), reader.known)
        for row in waiting:
            file.seek(start + row * row_type.itemsize)
            file.write(decode_row(row, scale))
    index = {"pictures": pictures, "unreadable": sorted(reasons.items()), "scale": scale}
    checksum = files.json_sha256([files.file_sha256(draft), *index.values()])
    path = draft.replace(_path_of(contents, preprocessing, reader))
    files.write_json(path.with_suffix(".json"), {"sha256": checksum, **index})
    return path, contents


@dataclass(frozen=True)
class DecodedDomain:
    """The readable images of one domain. `images`, `records` and `pictures` are in one order."""

    classes: tuple[str, ...]
    images: Split
    records: list[Record]
    pictures: NDArray[np.bytes_]  # a hash of each image's pixels, equal for duplicates
    cached: Decoded  # in which `images.rows` are its rows
    skipped: dict[str, str]  # path: why it could not be read
    ignored: dict[str, str]  # path: why it is no image to learn from
    warnings: list[str]
    notes: list[str]
    faults: list[DataError]  # that stop a new run

    @cached_property
    def features(self) -> str:
        """The backbone's name, if its cases are files of features."""
        cases = () if self.images.cases is None else self.images.cases
        if len(names := {case.encoder() for case in cases}) > 1:
            kinds = some_of(name or "images" for name in names)
            raise DataError(f"The cases are of several kinds: {kinds}. Keep one.")
        return min(names, default="")

    @cached_property
    def case_depth(self) -> int:
        """How its folders make its cases, for the model to make new ones alike."""
        cases = () if self.images.cases is None else self.images.cases
        return case_depth_of([each.case for each in cases]) if len(cases) else 0


def decode_domain(
    domain: str,
    records: Sequence[Record],
    preprocessing: Preprocessing,
    reader: Reader,
    uses_dicom_ids: bool = True,
) -> DecodedDomain:
    """Decode a domain's images through the cache, and number their classes."""
    cached = decode_all([record.image for record in records], preprocessing, domain, reader)
    check_contents(records, cached.contents)
    rows = np.delete(np.arange(len(records)), list(cached.unreadable))
    remarks = Remarks()
    for row, flags in zip(rows.tolist(), cached.table["remarks"][rows].tolist(), strict=True):
        remarks.add(describe(records[row], row) if any(flags) else "", compress(Remark, flags))
    notes = list(remarks.notes(f"of {domain!r}", preprocessing))
    if cached.scale:
        window = spell_window(cached.scale.window)
        notes.append(f"The high-bit-depth images of {domain!r} are read with window={window}.")
    readable = [records[row] for row in rows.tolist()]
    warnings = list(remarks.warnings(f"of {domain!r}", preprocessing))
    if uses_dicom_ids:
        ids = cached.table["ids"][rows].astype(str).tolist()
        readable, on_groups, doubts = with_dicom_groups(readable, ids)
        notes, warnings = notes + on_groups, warnings + doubts
    pictures = np.array(cached.pictures, dtype=np.bytes_)[rows]
    classes, is_multi_label = classes_of(readable), any(record.findings for record in records)
    labels = number_labels(readable, list(classes.values()), is_multi_label)
    cases = [
        CaseImages(record.image, reader, cached.scale, cached.contents[row])
        for row, record in zip(rows.tolist(), readable, strict=True)
        if isinstance(record.image, Case)
    ]
    images = Split(cached.store, rows, labels, units=_units(readable, pictures))
    images = replace(images, cases=np.array(cases, object) if cases else None)
    skipped, ignored, faults = dict[str, str](), dict[str, str](), {}
    for row, reason in cached.unreadable.items():
        name, label = describe(records[row], row), records[row].label
        (ignored if reason == LOCALIZER else skipped)[name] = reason
        if name_key(label) not in classes and not is_multi_label:
            faults[label] = lost_class(repr(domain), label, f"{name} ({reason})")
    if ignored:
        notes.append(f"Passed over at {domain!r}: {counted(len(ignored), 'localizer')}.")
    names, errors = tuple(classes.values()), list(faults.values())
    return DecodedDomain(
        names, images, readable, pictures, cached, skipped, ignored, warnings, notes, errors
    )


def _units(records: Sequence[Record], pictures: NDArray[np.bytes_]) -> Indices:
    """For each image, the least hash among its patient's pictures. That tells nothing of the id."""
    hashes = np.array([int(picture[:15], 16) for picture in pictures], np.int64)
    numbers = np.unique(hashes, return_inverse=True)[1]
    units = join_by_group(numbers, [name_key(record.group) for record in records])
    least = np.full(2 * len(units), hashes.max(initial=0))
    np.minimum.at(least, units, hashes)
    return least[units]


def check_readable(
    name: str, readable: int, skipped: dict[str, str], settings: DataSettings
) -> None:
    """Raise `InputError` if more than the share `max-unreadable` of the files was skipped."""
    total, limit = readable + len(skipped), settings.max_unreadable
    if skipped and (len(skipped) > limit * total or not readable):
        path, reason = next(iter(skipped.items()))
        fix = "Repair them"
        if reason == "no such file":
            fix = "Paths start at the label file's folder: set images=FOLDER if they lie elsewhere"
        text = (
            f"{len(skipped):,} of the {total:,} files of {name!r} cannot be used. `fedcausal "
            f"inspect` lists them. {fix}, or raise 'max-unreadable' from {limit:g}."
        )
        raise DataError(
            with_example(text, f"{path} ({reason})"), "Too many of its files cannot be used."
        )


def lost_class(owner: str, label: str, example: str) -> DataError:
    """The error for a class of which no file can be read."""
    text = (
        f"No file of the class {label!r} at {owner} can be read. Repair or remove them, or leave "
        f"the class out with {set_flag(f'labels.{label}', IGNORE)}."
    )
    return DataError(with_example(text, example), "It has a class of which no file can be read.")
