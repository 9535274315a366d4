"""The one image reader, shared by training and prediction, and the hashes of what it reads."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, cast

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedcausal_app.common.windows import Scale, Window, nearest_scale, spell_window
from fedcausal_app.datasets.images.corruptions import corrupt
from fedcausal_app.datasets.images.formats import DICOM_SUFFIXES, decode, from_pillow
from fedcausal_app.datasets.images.picture import (
    CT_WINDOW,
    LOCALIZER,
    TOO_LARGE,
    DecodingError,
    Deep,
    Part,
    Picture,
    Remark,
)
from fedcausal_app.datasets.images.resize import is_long
from fedcausal_app.datasets.images.stacks import CASE_SUFFIXES, parts_of
from fedcausal_app.datasets.records import Case, Collage, Corrupted, ImageSource
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.stored.files import file_sha256_once, json_sha256

MOST_BYTES = 2**31  # of a file
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff"}
SUFFIXES |= {".webp", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".avif"}
SUFFIXES |= {".heic", ".heif", *DICOM_SUFFIXES}
# Images that we cannot read. They are listed as skipped, so that none goes missing unseen.
FOREIGN_SUFFIXES = {".jxl", ".nii", ".svs", ".svg", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw"}

ReadBytes = Callable[[Path], bytes]


class UnreadableImageError(InputError):
    """A file cannot be read as an image. `reason` says why, without the path."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path} as an image ({reason}). Replace or remove it.")
        self.reason = reason


def read_file(path: Path) -> bytes:
    """An image file's bytes, or an `UnreadableImageError` with what the system said."""
    try:
        if not path.is_file():  # a pipe would never end
            raise UnreadableImageError(path, "no such file")
        if path.stat().st_size > MOST_BYTES:
            raise UnreadableImageError(path, f"over {MOST_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(path, error.strerror or one_line(error)) from error


@dataclass(frozen=True)
class Reader:
    """How files become 8-bit pictures."""

    window: Window | None = None  # the user's
    known: tuple[Scale, ...] = ()  # the training sites' scales, for images of a new site
    pinned: Scale | None = None  # that of a calibrated model's site, which no other may replace
    measures: bool = True  # the images' own shared scale. If not, each is read by itself
    refuses_other_scales: bool = True  # an image that the known scales would ruin
    ct_window: Window | None = CT_WINDOW  # if not, a CT slice is read as other deep images are
    microns_per_pixel: float = 0.5  # of a slide's tiles
    # Only stored models change these, to read new images as their training images were read.
    follows_presentation_shape: bool = True
    per_image_window: bool = False  # each deep image has its own window, by its depth
    eight_bit_colour: bool = False  # colour is cut to 8 bits, and a fourth band is alpha

    @classmethod
    def of(cls, settings: DataSettings) -> Self:
        """The reader that these settings ask for."""
        return cls(
            settings.fixed_window,
            ct_window=None if settings.window == "each" else CT_WINDOW,
            microns_per_pixel=settings.microns_per_pixel,
        )

    @property
    def windows(self) -> list[Window]:
        """The windows that are given or known."""
        return [self.window] if self.window else [scale.window for scale in self._scales]

    @property
    def _scales(self) -> tuple[Scale, ...]:
        return (self.pinned,) if self.pinned else self.known

    def load(self, source: ImageSource | Image.Image, read: ReadBytes = read_file) -> Picture:
        """Decode an image. `read` gives the bytes of each file that it is made from."""
        if isinstance(source, Collage):
            image, mask, background = (self.open(path, read) for path in source)
            background = ImageOps.fit(background, image.size, Image.Resampling.LANCZOS)
            return Picture(Image.composite(image, background, mask.convert("L").resize(image.size)))
        if isinstance(source, Corrupted):
            clean = self.open(source.picture, read)
            return Picture(corrupt(clean, source.corruption, source.severity))
        if isinstance(source, Image.Image):
            path, picture = Path("image"), from_pillow(source, self.eight_bit_colour)
        elif isinstance(source, Path):
            path, picture = source, self._load_file(source, read)
        elif isinstance(source, Case):
            path, picture = Path(source.name), self._load_case(source)
        else:
            return Picture(Image.fromarray(source).convert("RGB"))
        if self.refuses_other_scales and (scale := self._known_scale(picture)):
            assert isinstance(picture.image, Deep)
            if scale.ruins(limits := picture.image.limits):
                raise UnreadableImageError(
                    path,
                    f"its values, {spell_window(limits)}, are of another scale than the model's, "
                    f"{spell_window(scale.window)}: set window=LOW,HIGH, or calibrate the model to "
                    "this scanner, or in a run set window=each",
                )
        return picture

    def limits(self, picture: Picture) -> Window | None:
        """The picture's darkest and brightest value, if it needs a scale shared with others."""
        return self._unwindowed_limits(picture) if self.measures else None

    def _unwindowed_limits(self, picture: Picture) -> Window | None:
        deep = picture.image
        if self.window or self.per_image_window or not isinstance(deep, Deep):
            return None
        has_window = deep.windowed is not None or (deep.is_hounsfield and self.ct_window)
        return None if has_window else deep.limits

    def _known_scale(self, picture: Picture) -> Scale | None:
        """The model's scale for a picture that is read by itself, if the model has one."""
        limits = None if self.measures else self._unwindowed_limits(picture)
        return nearest_scale(limits, self._scales) if limits and self._scales else None

    def render(self, picture: Picture, scale: Scale | None) -> tuple[Image.Image, list[Remark]]:
        """The picture in 8-bit RGB, and the remarks on it. `scale` is that of its site, if any."""
        image, remarks = picture.image, list(picture.remarks)
        if isinstance(deep := image, Deep):
            if self.window:
                window = self.window
            elif deep.is_hounsfield and self.ct_window:
                window = self.ct_window
                remarks.append(Remark.CT)
            elif deep.windowed is not None:
                deep, window = replace(deep, values=deep.windowed), (0, 1)
            else:
                scale = scale or self._known_scale(picture)
                window = scale.window if scale else deep.window_by_depth(self.per_image_window)
            # The file's own window can also make one shade of values that differ.
            is_blank = len({*deep.limits}) < len({*cast(Deep, image).limits})
            if is_blank or deep.is_flattened_by(window):
                remarks.append(Remark.FLATTENED)
            rendered = from_pillow(deep.to_image(window), self.eight_bit_colour)
            image, remarks = rendered.image, [*remarks, *rendered.remarks]
        assert isinstance(image, Image.Image)
        if picture.is_reversed and self.follows_presentation_shape:
            image = ImageOps.invert(image)
        return image, [*remarks, Remark.LONG] if is_long(image.size) else remarks

    def open(self, source: ImageSource | Image.Image, read: ReadBytes = read_file) -> Image.Image:
        """One image on its own, in RGB. If it is deep, it takes `window` or that of its depth."""
        return self.render(self.load(source, read), None)[0]

    def _load_file(self, path: Path, read: ReadBytes = read_file) -> Picture:
        with decoding(path), warnings.catch_warnings(action="ignore"):
            return decode(read(path), path.suffix.lower(), self.eight_bit_colour)

    def parts(self, case: Case) -> Iterator[Part]:
        """A case's images, each named by its file and its place in that. One file is open."""
        for path in case.files:
            yield from self._parts_of(path)

    def _parts_of(self, path: Path) -> list[Part]:
        try:
            with decoding(path), warnings.catch_warnings(action="ignore"):
                parts = parts_of(path, read_file, self.microns_per_pixel)
        except UnreadableImageError as error:
            if error.reason == LOCALIZER:
                return []
            raise
        return [
            part._replace(name=f"{path.name} {part.name}".strip(), load=partial(_load, path, part))
            for part in parts
        ] or [Part(path.name, partial(self._load_file, path))]

    def _load_case(self, case: Case) -> Picture:
        """One picture to stand for the case. Each file must be readable, as any may decide."""
        middle = None
        for number, path in enumerate(case.files):
            try:
                if parts := self._parts_of(path):
                    picture = parts[(len(parts) - 1) // 2].load()
                    middle = picture if 2 * number < len(case.files) else middle or picture
            except UnreadableImageError as error:
                if len(case.files) == 1:
                    raise
                raise UnreadableImageError(
                    Path(case.name), f"a file of it: {error.reason}"
                ) from None
        if not middle:
            raise UnreadableImageError(Path(case.name), LOCALIZER)
        digest = hashlib.sha256(" ".join(sorted(content_hash(case).split())).encode())
        return middle._replace(digest=digest.hexdigest()[:32])


def _load(path: Path, part: Part) -> Picture:
    with decoding(path):
        return part.load()


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Turn whatever a decoder raises on this file into an `UnreadableImageError`."""
    try:
        yield
    except (InputError, MemoryError):  # a lack of memory is no fault of the file
        raise
    except DecodingError as error:
        raise UnreadableImageError(path, str(error)) from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, TOO_LARGE) from None
    except UnidentifiedImageError:
        reason = "not in a known image format"
        if path.name.lower().endswith(CASE_SUFFIXES):
            reason = "a whole case, which is damaged or lies among single images"
        elif path.suffix.lower() in FOREIGN_SUFFIXES:
            reason = "convert it to PNG or TIFF"
        raise UnreadableImageError(path, reason) from None
    except Exception as error:  # decoders raise nearly anything on a damaged file
        raise UnreadableImageError(path, one_line(error)) from error


def content_hash(source: ImageSource, read: ReadBytes = read_file) -> str:
    """A hash of an image's bytes, without decoding it.

    For a file that cannot be read it is the reason instead, so it changes once the file can be
    read.
    """
    if isinstance(source, Collage):
        return "".join(content_hash(path, read) for path in source)
    if isinstance(source, Case):
        return " ".join(map(_file_hash, source.files))
    if isinstance(source, Corrupted):
        return f"{content_hash(source.picture, read)} {source.corruption} {source.severity}"
    if not isinstance(source, Path):
        return _hash_pixels(source.shape, source.tobytes())
    try:
        return hashlib.sha256(read(source)).hexdigest()
    except UnreadableImageError as error:
        return "absent" if error.reason == "no such file" else error.reason


def _file_hash(path: Path) -> str:
    """A slide is too large to be read at once."""
    with suppress(OSError):
        if path.is_file():
            return file_sha256_once(path)
    return json_sha256(str(path))  # so that two missing files are no copies


def hash_of_picture(picture: Picture, image: Image.Image) -> str:
    """A hash of a picture's pixels at full size, given the `image` that the reader renders."""
    if picture.digest:
        return picture.digest
    if isinstance(picture.image, Deep):  # whatever the site's window
        return _hash_pixels(image.size, picture.image.values.astype(np.float32).tobytes())
    return _hash_pixels(image.size, image.tobytes())


def _hash_pixels(shape: tuple[int, ...], raw: bytes) -> str:
    digest = hashlib.sha256(repr(shape).encode())
    digest.update(raw)
    return digest.hexdigest()[:32]
