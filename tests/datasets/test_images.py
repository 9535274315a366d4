import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

from fedcausal_app import InputError
from fedcausal_app.datasets import cache
from fedcausal_app.datasets.images import find_images, prepare, read_image
from fedcausal_app.preprocessing import Preprocessing

GREY = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
EIGHT = Preprocessing(8)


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
def test_modes_give_the_picture_that_a_viewer_shows(image):
    image.save("image.png")
    assert np.array_equal(read_image(Path("image.png"), EIGHT), [GREY] * 3)


def test_a_rotated_photo_is_read_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save("image.png", exif=exif)
    assert np.array_equal(read_image(Path("image.png"), EIGHT)[0], GREY)


def test_resizing_agrees_with_torchvision():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 96, 3), dtype=np.uint8))
    expected = transforms.CenterCrop(24)(transforms.Resize(32)(image))
    actual = prepare(image, Preprocessing(24, crop=0.75))
    assert np.abs(actual.transpose(1, 2, 0) - np.asarray(expected, dtype=int)).max() <= 1


def test_litter_and_circular_links_are_passed_over(tmp_path):
    for name in ["a/x.PNG", "a/._x.png", "a/Thumbs.db", ".ipynb_checkpoints/y.png", "b/c/z.jpeg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert list(find_images(tmp_path)) == [tmp_path / "a/x.PNG", tmp_path / "b/c/z.jpeg"]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCAUSAL_CACHE", str(tmp_path / "cache"))
    Image.fromarray(GREY).save(tmp_path / "image.bmp")
    cache.decode_all([tmp_path / "image.bmp"], EIGHT)
    return tmp_path / "image.bmp"


def test_a_warm_cache_decodes_nothing(cached, monkeypatch):
    monkeypatch.delattr(cache, "read_image")
    assert np.array_equal(cache.decode_all([cached], EIGHT)[0][0, 0], GREY)


def test_a_change_of_the_same_size_and_date_is_noticed(cached):
    before = cached.stat()
    Image.fromarray(GREY.T).save(cached)
    os.utime(cached, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(cache.decode_all([cached], EIGHT)[0][0, 0], GREY.T)


@pytest.mark.parametrize("damage", [lambda raw: raw[:-5], lambda raw: raw[:-5] + b"12345"])
@pytest.mark.parametrize("suffix", ["npy", "json"])
def test_a_damaged_cache_is_rebuilt(cached, damage, suffix):
    (path,) = Path("cache/images").glob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert np.array_equal(cache.decode_all([cached], EIGHT)[0][0], [GREY] * 3)


def test_a_cache_that_cannot_be_written_names_the_fix(cached, monkeypatch):
    monkeypatch.setenv("FEDCAUSAL_CACHE", str(cached))
    with pytest.raises(InputError, match="Set FEDCAUSAL_CACHE"):
        cache.decode_all([cached], EIGHT)
