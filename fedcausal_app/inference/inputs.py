"""Read the images of one call to a model, and say what was lost of them."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fedcausal_app.common.events import tell
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import Scale, Window, choose_scale, measure_scale, spell_window
from fedcausal_app.datasets.images.case_images import CaseImages
from fedcausal_app.datasets.images.picture import Picture, Remarks
from fedcausal_app.datasets.images.reader import Reader, UnreadableImageError
from fedcausal_app.datasets.images.resize import to_pixels
from fedcausal_app.datasets.listing.python import export_dataset
from fedcausal_app.datasets.records import Case
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError


@dataclass(frozen=True)
class Upload:
    """An image file's bytes. Only DICOM without a header needs the `suffix`."""

    content: bytes
    suffix: str = ""


ImageSource = Path | Image.Image | Upload | Case


class Read(NamedTuple):
    """One source's pixels, or the `error` that says why it has none."""

    path: Path | None
    pixels: Pixels | None = None
    error: str | None = None
    ids: tuple[str, ...] = ()  # as in `Picture`
    digest: str = ""  # of the pixels, by which copies are known
    is_blank: bool = False
    flaw: str = ""  # why no model could tell anything from it, if `finds_flaws` asked
    case: CaseImages | None = None  # of which `pixels` are only one image's


_BLANK = 4  # levels, between which all of a blank image's pixels lie
_LEAST_SIDE = 8  # pixels
# Noise varies by more levels than this, and its neighbouring pixels correlate less than this.
_NOISE_DEVIATION, _NOISE_CORRELATION = 30, 0.2
_MOST_HELD, _MOST_AHEAD = 256, 1_000_000  # open images, and paths, while the scale is measured


def read_each(
    sources: Iterator[ImageSource],
    reader: Reader,
    preprocessing: Preprocessing,
    finds_flaws: bool = False,
) -> Iterator[Read]:
    """Decode each source, and fit it to the model's size.

    Each is read by itself, unless the reader `measures` one scale for all deep images.
    """
    scale, remarks = None, Remarks()
    while (source := next(sources, None)) is not None:
        path = Path(str(source)) if isinstance(source, Path | Case) else None
        try:
            picture = _load(reader, source)
        except UnreadableImageError as error:
            yield Read(path, error=error.reason)
            continue
        if not scale and (limits := reader.limits(picture)):
            ahead = _read_ahead(sources)
            scale, sources = _scale_of(limits, ahead, reader), chain(ahead, sources)
        image, notes = reader.render(picture, scale)
        remarks.add(str(path or f"image {remarks.images}"), notes)
        pixels = to_pixels(image, preprocessing)
        if isinstance(source, Case):
            case = CaseImages(source, reader, scale)
            yield Read(path, pixels, None, picture.ids, picture.digest, case=case)
            continue
        digest = hashlib.sha256(pixels.tobytes()).hexdigest()[:16]
        is_blank = bool(np.ptp(pixels, axis=(1, 2)).max() <= _BLANK)
        flaw = _flaw_of(image, is_blank) if finds_flaws else ""
        yield Read(path, pixels, None, picture.ids, digest, is_blank, flaw)
    for text in remarks.warnings("that were given", preprocessing):
        tell("warning", text)


def _flaw_of(image: Image.Image, is_blank: bool) -> str:
    if min(image.size) < _LEAST_SIDE:
        return f"This image has only {image.width} × {image.height} pixels."
    if is_blank:
        return "This image is blank."
    some = image.resize((image.width, min(image.height, 32)), Image.Resampling.NEAREST)
    rows = np.asarray(some, np.float32)
    variance = rows.var(axis=(0, 1)).mean()
    if variance < _NOISE_DEVIATION**2 or image.width < 2 * _LEAST_SIDE:
        return ""
    correlation = 1 - np.square(np.diff(rows, axis=1)).mean() / (2 * variance)
    return "This image is noise." if abs(correlation) < _NOISE_CORRELATION else ""


def _load(reader: Reader, source: ImageSource) -> Picture:
    if isinstance(source, Upload):
        return reader.load(Path(f"upload{source.suffix}"), lambda _: source.content)
    return reader.load(source)


def _read_ahead(sources: Iterator[ImageSource]) -> list[ImageSource]:
    """All the rest, but no more than fits in memory: a stream may never end."""
    ahead, held = [], 0
    for source in sources:
        ahead.append(source)
        held += not isinstance(source, Path | Case)
        if held == _MOST_HELD or len(ahead) == _MOST_AHEAD:
            break
    return ahead


def _scale_of(first: Window, others: list[ImageSource], reader: Reader) -> Scale:
    if reader.pinned:
        return reader.pinned
    limits = [first]
    for source in others:
        with suppress(UnreadableImageError):
            limits += filter(None, [reader.limits(_load(reader, source))])
    scale = choose_scale(measure_scale(limits), reader.known)
    tell("note", f"These deep images are read with window={spell_window(scale.window)}.")
    return scale


@contextmanager
def as_case(images: Iterable[tuple[str, Upload | Image.Image]]) -> Iterator[Case]:
    """Named files or open images as one case. Its readers need files, which last for the block."""
    with TemporaryDirectory() as folder:
        files = []
        for number, (name, image) in enumerate(images):
            # A folder for each, so that no file can lead its reader to another.
            files.append(Path(folder, str(number), re.sub(r"[^\w. -]|^\.", "_", name)[-100:]))
            files[-1].parent.mkdir()
            if isinstance(image, Upload):
                files[-1].write_bytes(image.content)
            else:
                image.save(files[-1], "TIFF")
        yield Case("the case", tuple(files))


def each_image(
    images: Any, files_in: Callable[[list[Path]], Sequence[ImageSource]]
) -> Iterator[ImageSource]:
    """The files and open images in whatever `Model.predict` was given."""
    if isinstance(images, str | os.PathLike):
        yield from files_in([Path(images)])
    elif hasattr(images, "columns") or hasattr(images, "features"):  # a DataFrame or a dataset
        yield from files_in([export_dataset(images)])
    elif isinstance(images, Image.Image):
        yield images
    elif isinstance(images, bytes):
        yield Upload(images)
    elif isinstance(images, np.ndarray) and images.ndim != 4 and images.dtype.kind not in "OU":
        is_shaped = images.ndim == 2 or (images.ndim == 3 and images.shape[2] in (1, 3, 4))
        if images.dtype != np.uint8 or not is_shaped:
            raise InputError(
                f"Cannot read a {images.dtype} array of shape {images.shape} as an image. "
                "Give uint8 values shaped (height, width) or (height, width, channels)."
            )
        yield Image.fromarray(images[..., 0] if images.shape[2:] == (1,) else images)
    elif isinstance(images, Iterable) and not hasattr(images, "detach"):
        for item in images:
            yield from each_image(item, files_in)
    else:
        raise InputError(
            f"Cannot read a {type(images).__name__} as an image. "
            "Give paths, a file's bytes, PIL images or uint8 NumPy arrays."
        )
