import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from torchvision import transforms

from fedcausal_app import InputError
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets.cache.images import decode_all
from fedcausal_app.datasets.images.reader import Reader, UnreadableImageError
from fedcausal_app.datasets.images.resize import to_pixels
from fedcausal_app.datasets.listing.folders import find_images

GREY = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
EIGHT = Preprocessing(8)


def read_image(path):
    return to_pixels(Reader().open(path), EIGHT)


def read_cached(path):
    return decode_all([path], EIGHT, "a", Reader()).store[0]


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(GREY),
        Image.fromarray(GREY).convert("P"),
        Image.fromarray(GREY).convert("RGBA"),
        Image.fromarray(GREY.astype(np.uint16) * 257),
        Image.fromarray(np.dstack([np.zeros_like(GREY), 255 - GREY])),  # black ink on nothing
    ],
    ids=lambda image: image.mode,
)
def test_every_mode_gives_the_same_picture_in_srgb(image):
    image.save("image.png")
    assert np.array_equal(read_image(Path("image.png")), [GREY] * 3)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (GREY.astype(np.uint16), {}),
        (GREY.astype(np.uint16) * 16, {}),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), {}),
        (GREY.astype(np.int32) * 257, {}),
        (GREY.astype(np.float32), {}),
        (GREY.astype(np.float32) / 255, {}),
        (np.where(GREY == 0, np.nan, GREY / 255).astype(np.float32), {}),
        (np.where(GREY == 252, 1.05, GREY / 255).astype(np.float32), {}),
        (GREY.astype(np.int32) * 12 - 1024, {}),
        (65535 - GREY.astype(np.uint16) * 257, {"tiffinfo": {262: 0}}),
    ],
    ids=[
        "8 in 16",
        "12 in 16",
        "big-endian",
        "32",
        "float",
        "unit",
        "nan",
        "overshoot",
        "ct",
        "inverted",
    ],
)
def test_scanners_bit_depths(values, options):
    Image.fromarray(values).save("image.tif", **options)
    assert np.abs(read_image(Path("image.tif")).astype(int) - GREY).max() <= 3


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("CMYK", "jpg"), ("CMYK", "tif"), ("LAB", "tif"), ("YCbCr", "jpg"), ("P", "gif")]
    + [("RGB", suffix) for suffix in ("bmp", "webp", "jp2", "avif", "ppm")],
)
def test_colour_spaces_and_formats(mode, suffix):
    Image.new("RGB", (16, 16), (204, 102, 51)).convert(mode).save(f"image.{suffix}")
    pixels = read_image(Path(f"image.{suffix}"))
    assert pixels.mean(axis=(1, 2)) == pytest.approx([204, 102, 51], abs=5)


def test_an_embedded_profile_is_applied_and_a_broken_one_is_not():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    renamed = profile.replace("sRGB".encode("utf-16-be"), "mine".encode("utf-16-be"))
    swapped = renamed.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    for icc, expected in [(swapped, [0, 0, 255]), (b"broken" * 40, [255, 0, 0])]:
        Image.new("RGB", (8, 8), "red").save("image.png", icc_profile=icc)
        assert read_image(Path("image.png"))[:, 0, 0] == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("mode", ["P", "L", "RGB", "I;16"])
def test_a_transparent_colour_is_white(mode):
    Image.new(mode, (8, 8)).save("image.png", transparency=(0, 0, 0) if mode == "RGB" else 0)
    assert read_image(Path("image.png")).min() == 255


STORED = {1: GREY, 2: GREY[:, ::-1], 3: GREY[::-1, ::-1], 4: GREY[::-1], 5: GREY.T}
STORED |= {6: np.rot90(GREY), 7: GREY[::-1, ::-1].T, 8: np.rot90(GREY, -1)}


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_is_read_upright(orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation]).save(f"image.{suffix}", exif=exif)
    assert np.array_equal(read_image(Path(f"image.{suffix}"))[0], GREY)


@given(
    st.sampled_from(["png", "jpg", "gif", "bmp", "webp"]),
    st.integers(0, 400),
    st.binary(max_size=9),
)
def test_a_damaged_file_gives_a_picture_or_a_reason(suffix, place, noise):
    path = Path(f"image.{suffix}")
    Image.fromarray(GREY).save(path)
    raw = path.read_bytes()
    place %= len(raw)
    path.write_bytes(raw[:place] + noise + raw[place + len(noise) :] * bool(noise))
    try:
        outcome = read_image(path).shape == (3, 8, 8)
    except UnreadableImageError as error:
        outcome = error.reason
    assert outcome


@pytest.mark.parametrize("side", [13_300, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    Image.new("1", (8, 8)).save("huge.png")
    raw = Path("huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">2I", side, side) + raw[24:29]
    Path("huge.png").write_bytes(
        raw[:12] + header + struct.pack(">I", zlib.crc32(header)) + raw[33:]
    )
    with pytest.raises(UnreadableImageError, match="over 175,000,000 pixels"):
        read_image(Path("huge.png"))


def test_too_deep_a_folder_is_refused():
    Path("top", *"a" * 40).mkdir(parents=True)
    with pytest.raises(InputError, match="over 32 folders deep"):
        list(find_images(Path("top")))


def test_resizing_agrees_with_torchvision():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 96, 3), dtype=np.uint8))
    expected = transforms.CenterCrop(24)(transforms.Resize(32)(image))
    actual = to_pixels(image, Preprocessing(24, crop=0.75))
    assert np.abs(actual.transpose(1, 2, 0) - np.asarray(expected, dtype=int)).max() <= 1


def test_litter_and_circular_links_are_passed_over(tmp_path):
    for name in [
        "a/x.PNG",
        "a/._x.png",
        "a/Thumbs.db",
        ".ipynb_checkpoints/y.png",
        "@eaDir/t.jpg",
        "b/c/z.jpeg",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert list(find_images(tmp_path)) == [tmp_path / "a/x.PNG", tmp_path / "b/c/z.jpeg"]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCAUSAL_CACHE", str(tmp_path / "cache"))
    Image.fromarray(GREY).save(tmp_path / "image.bmp")
    read_cached(tmp_path / "image.bmp")
    return tmp_path / "image.bmp"


def test_a_warm_cache_decodes_nothing(cached, monkeypatch):
    monkeypatch.delattr(Reader, "load")
    assert np.array_equal(read_cached(cached)[0], GREY)


def test_a_change_of_the_same_size_and_date_is_noticed(cached):
    before = cached.stat()
    Image.fromarray(GREY.T).save(cached)
    os.utime(cached, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(read_cached(cached)[0], GREY.T)


@pytest.mark.parametrize("damage", [lambda raw: raw[:-5], lambda raw: raw[:-5] + b"12345"])
@pytest.mark.parametrize("suffix", ["npy", "json"])
def test_a_damaged_cache_is_rebuilt(cached, damage, suffix):
    (path,) = Path("cache/images").glob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert np.array_equal(read_cached(cached), [GREY] * 3)


def test_a_cache_that_cannot_be_written_names_the_fix(cached, monkeypatch):
    monkeypatch.setenv("FEDCAUSAL_CACHE", str(cached))
    with pytest.raises(InputError, match="Set FEDCAUSAL_CACHE"):
        read_cached(cached)
