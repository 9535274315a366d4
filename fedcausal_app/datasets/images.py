"""The one image reader, shared by training and prediction."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from PIL import Image, ImageOps, UnidentifiedImageError

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import Scale, Window, nearest_scale, spell_window
from fedcausal_app.datasets.corruptions import corrupt
from fedcausal_app.datasets.decoding.deep import Deep
from fedcausal_app.datasets.decoding.formats import DICOM_SUFFIXES, decode, from_pillow
from fedcausal_app.datasets.decoding.picture import TOO_LARGE, DecodingError, Picture, Remark
from fedcausal_app.datasets.fitting import is_long, to_pixels
from fedcausal_app.datasets.records import Collage, Corrupted, Source
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.settings.schema import DataSettings

MOST_BYTES = 2**31  # of a file
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff"}
SUFFIXES |= {".webp", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".avif"}
SUFFIXES |= {".heic", ".heif", *DICOM_SUFFIXES}
# Images that we cannot read. They are listed as skipped, so that none goes missing unseen.
FOREIGN_SUFFIXES = {".jxl", ".nii", ".svs", ".svg", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
CONVERT = "convert it to PNG or TIFF"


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
    # Only stored models of release 0.1 set these two, because their training images were read so.
    per_image_window: bool = False  # each deep image has its own window, by its depth
    eight_bit_colour: bool = False  # colour is cut to 8 bits, and a fourth band is alpha

    @classmethod
    def of(cls, settings: DataSettings) -> Self:
        """The reader that these settings ask for."""
        return cls(settings.fixed_window)

    @property
    def windows(self) -> list[Window]:
        """The windows that are given or known."""
        scales = [self.pinned] if self.pinned else self.known
        return [self.window] if self.window else [scale.window for scale in scales]

    def load(
        self, source: Source | Image.Image, read: Callable[[Path], bytes] = read_file
    ) -> Picture:
        """Decode an image. `read` gives the bytes of each file that it is made from."""
        if isinstance(source, Image.Image):
            return self._checked(from_pillow(source, self.eight_bit_colour), Path("image"))
        if isinstance(source, Path):
            return self._checked(self._load_file(source, read), source)
        if isinstance(source, Collage):
            picture, mask, background = (self.open(path, read) for path in source)
            background = ImageOps.fit(background, picture.size, Image.Resampling.LANCZOS)
            mask = mask.convert("L").resize(picture.size)
            return Picture(Image.composite(picture, background, mask))
        if isinstance(source, Corrupted):
            clean = self.open(source.picture, read)
            return Picture(corrupt(clean, source.corruption, source.severity))
        return Picture(Image.fromarray(source).convert("RGB"))

    def limits(self, picture: Picture) -> Window | None:
        """The picture's darkest and brightest value, if it needs a scale shared with others."""
        return self._unwindowed_limits(picture) if self.measures else None

    def _unwindowed_limits(self, picture: Picture) -> Window | None:
        deep = picture.image
        if not isinstance(deep, Deep) or deep.viewed is not None:
            return None
        return None if self.window or self.per_image_window else deep.limits

    def _known_scale(self, picture: Picture) -> Scale | None:
        """The model's scale for a picture that is read by itself, if the model has one."""
        scales = [self.pinned] if self.pinned else self.known
        limits = None if self.measures else self._unwindowed_limits(picture)
        return nearest_scale(limits, scales) if limits and scales else None

    def _checked(self, picture: Picture, path: Path) -> Picture:
        scale, limits = self._known_scale(picture), self._unwindowed_limits(picture)
        if scale and limits and self.refuses_other_scales and scale.ruins(limits):
            raise UnreadableImageError(
                path,
                f"its values, {spell_window(limits)}, are of another scale than the model's, "
                f"{spell_window(scale.window)}: set window=LOW,HIGH, or calibrate the model to "
                "this scanner, or in a run set window=each",
            )
        return picture

    def show(self, picture: Picture, scale: Scale | None) -> tuple[Image.Image, list[Remark]]:
        """The picture in RGB, and all that there is to remark on it."""
        image, remarks = picture.image, list(picture.remarks)
        if isinstance(deep := image, Deep):
            if self.window:
                window = self.window
            elif deep.viewed is not None:
                deep, window = replace(deep, values=deep.viewed), (0, 1)
            else:
                scale = scale or self._known_scale(picture)
                window = scale.window if scale else deep.window_by_depth(self.per_image_window)
            shown = from_pillow(deep.shown(window), self.eight_bit_colour)
            is_flat = deep.is_flattened_by(window) or _is_blank(deep, image)
            image, remarks = shown.image, remarks + [*shown.remarks] + [Remark.FLATTENED] * is_flat
        assert isinstance(image, Image.Image)
        return image, remarks + [Remark.LONG] * is_long(image.size)

    def open(
        self, source: Source | Image.Image, read: Callable[[Path], bytes] = read_file
    ) -> Image.Image:
        """One image on its own, in RGB. If it is deep, it takes `window` or that of its depth."""
        return self.show(self.load(source, read), None)[0]

    def _load_file(self, path: Path, read: Callable[[Path], bytes]) -> Picture:
        suffix = path.suffix.lower()
        try:
            with warnings.catch_warnings(action="ignore"):
                return decode(read(path), suffix, self.eight_bit_colour)
        except (UnreadableImageError, MemoryError):  # a lack of memory is no fault of the file
            raise
        except DecodingError as error:
            raise UnreadableImageError(path, str(error)) from None
        except Image.DecompressionBombError:
            raise UnreadableImageError(path, TOO_LARGE) from None
        except UnidentifiedImageError:
            reason = CONVERT if suffix in FOREIGN_SUFFIXES else "not in a known image format"
            raise UnreadableImageError(path, reason) from None
        except Exception as error:  # decoders raise nearly anything on a damaged file
            raise UnreadableImageError(path, one_line(error)) from error


def _is_blank(viewed: Deep, stored: Image.Image | Deep) -> bool:
    """Whether a file's own window has made one shade of values that differ."""
    return len({*viewed.limits}) == 1 and isinstance(stored, Deep) and len({*stored.limits}) > 1


def open_image(source: Source, read: Callable[[Path], bytes] = read_file) -> Image.Image:
    """One image on its own, in RGB."""
    return Reader().open(source, read)


def prepare(image: Image.Image, preprocessing: Preprocessing) -> Pixels:
    """`read_image`, for an image that is already open."""
    return to_pixels(Reader().open(image), preprocessing)


def read_image(source: Source, preprocessing: Preprocessing) -> Pixels:
    """Decode, crop and resize an image on its own, to uint8 pixels of shape (3, size, size)."""
    return to_pixels(open_image(source), preprocessing)
