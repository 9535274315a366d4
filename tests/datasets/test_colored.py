import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedcausal_app import InputError
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import open_data
from fedcausal_app.datasets.images.resize import crop_and_resize_grey, to_pixels
from fedcausal_app.planning.resolve import resolve

FOUR = Preprocessing(4)


def write_idx(folder, compress=False):
    """Files in MNIST's format, in which an image's brightness gives away its kind."""
    folder.mkdir(parents=True)
    for part, count in [("train", 10_000), ("t10k", 2_000)]:
        kinds = (np.arange(count) % 10).astype(np.uint8)
        for name, raw in {
            "images-idx3": struct.pack(">4I", 2051, count, 4, 4) + (kinds + 1).repeat(16).tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, count) + kinds.tobytes(),
        }.items():
            path = folder / f"{part}-{name}-ubyte{'.gz' if compress else ''}"
            path.write_bytes(gzip.compress(raw) if compress else raw)


def kinds_and_agreement(split):
    red, green, blue = split.inputs(slice(None))[:, :, 0, 0].T.astype(int)
    assert not blue.any()
    assert not (red * green).any()
    kinds = red + green - 1
    assert np.array_equal(split.labels, kinds >= 5)
    return kinds, (green > 0) == (kinds < 5)


@pytest.fixture(autouse=True)
def _data_here(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCAUSAL_DATA", str(tmp_path))


@pytest.mark.parametrize(
    ("card", "folder", "compress"),
    [("cmnist", "MNIST/raw", False), ("cfmnist", "FashionMNIST", True)],
)
def test_the_papers_protocol(card, folder, compress):
    write_idx(Path(folder), compress)
    data = open_data(resolve({"data": card}))
    assert len(data.sources) == 10

    total, rates, subsets = 0, [], set()
    for site in data.sources:
        train, validation = data.load(site, FOUR).splits.values()
        kinds, agrees = kinds_and_agreement(train)
        assert [kind >= 5 for kind in np.unique(kinds)] == [False, False, True, True]
        assert np.array_equal(train.minority, ~agrees)
        assert len(validation) == pytest.approx(len(train) / 4, abs=1)
        total += len(train) + len(validation)
        rates.append(agrees.mean())
        subsets.add(tuple(np.unique(kinds)))
    assert total == 10_000
    assert min(rates) > 0.8
    assert np.ptp(rates) > 0.05

    tests = data.load("test", FOUR).splits
    assert list(tests) == [f"p={tenth / 10}" for tenth in range(11)]
    for tenth, split in enumerate(tests.values()):
        kinds, agrees = kinds_and_agreement(split)
        assert len(kinds) == 2_000
        assert agrees.mean() == pytest.approx(tenth / 10, abs=0.04 if 0 < tenth < 10 else 0)
        assert {tuple(np.unique(kinds[mask])) for mask in split.subsets} == subsets


def test_any_p():
    write_idx(Path("MNIST/raw"))
    data = open_data(resolve({"data": "cmnist", "source-p": 0.6, "test-p": "0.25"}))
    assert kinds_and_agreement(data.load("client-0", FOUR).splits["train"])[
        1
    ].mean() == pytest.approx(0.6, abs=0.05)
    assert list(data.load("test", FOUR).splits) == ["p=0.25"]


def test_missing_files_say_what_to_put_where(tmp_path):
    with pytest.raises(InputError, match=f"{tmp_path}/MNIST/raw. Put train-images-idx3-ubyte"):
        open_data(resolve({"data": "cmnist"}))


def test_a_cut_download_is_named():
    write_idx(Path("MNIST/raw"))
    path = Path("MNIST/raw/t10k-images-idx3-ubyte")
    path.write_bytes(path.read_bytes()[:-7])
    with pytest.raises(InputError, match=r"t10k-images.*Download it again"):
        open_data(resolve({"data": "cmnist"}))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("size", "crop"), [(14, 1.0), (28, 1.0), (45, 0.875)])
def test_resizing_many_grey_images_at_once_gives_the_same_pixels(size, crop, interpolation):
    images = np.random.default_rng(0).integers(0, 256, (5, 28, 28), dtype=np.uint8)
    preprocessing = Preprocessing(size, crop, interpolation)
    singly = [to_pixels(Image.fromarray(one).convert("RGB"), preprocessing)[0] for one in images]
    assert np.array_equal(crop_and_resize_grey(images, preprocessing), singly)
