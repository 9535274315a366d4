"""Deep images share one scale, and nothing of a picture is lost without a word."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import FOLDER_RUN, call_main, noise, save_image

import fedcausal_app
from fedcausal_app import InputError, inspect
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import open_data
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.datasets.images.resize import to_pixels
from fedcausal_app.planning.resolve import resolve

RUN = FOLDER_RUN | {"method": "fedavg", "rounds": 4, "local_steps": 10, "data": "set"}


def colour(values):
    return np.dstack([values.astype(np.uint16)] * 3)


WRITERS = {
    "grey.png": lambda path, values: save_image(path, values.astype(np.uint16)),
    "colour.png": lambda path, values: path.write_bytes(imagecodecs.png_encode(colour(values))),
    "colour.jp2": lambda path, values: path.write_bytes(imagecodecs.jpeg2k_encode(colour(values))),
    "colour.ppm": lambda path, values: path.write_bytes(
        b"P6 16 16 65535\n" + colour(values).astype(">u2").tobytes()
    ),
    "12 bits.tif": lambda path, values: tifffile.imwrite(
        path, colour(values / 4), compression="lzw"
    ),
    "planes.tif": lambda path, values: tifffile.imwrite(
        path, np.stack([values / 1e6] * 3), photometric="rgb", planarconfig="separate"
    ),
    "signed.tif": lambda path, values: tifffile.imwrite(path, (values - 20000).astype(np.int16)),
    "offset.tif": lambda path, values: tifffile.imwrite(path, (values + 1e6).astype(np.uint32)),
}


def write_site(site, kind="grey.png", levels=(("dim", 3000), ("bright", 12000))):
    rng = np.random.default_rng(list(site.encode()))
    for label, level in levels:
        Path("set", site, label).mkdir(parents=True)
        for number in range(8):
            values = rng.normal(level, 50, (16, 16))
            values[0, 0] = 65535 - 20000 if number == 0 else level  # a hot pixel
            WRITERS[kind](Path("set", site, label, f"{number} {kind}"), values)


def brightness(site, **settings):
    """Each class's lowest and highest median, as the model gets them."""
    data = open_data(resolve({"data": "set", **settings})).load(site, Preprocessing(16))
    found = {}
    for split in data.splits.values():
        for label, image in zip(split.labels, split.inputs(slice(None)), strict=True):
            found.setdefault(data.classes[label], []).append(np.median(image))
    return {name: (min(values), max(values)) for name, values in found.items()}


@pytest.mark.parametrize("kind", WRITERS)
def test_one_scale_whatever_the_depth_type_or_offset(kind):
    write_site("a", kind)
    found = brightness("a")
    assert found == {
        "dim": pytest.approx((3, 3), abs=2),
        "bright": pytest.approx((252, 252), abs=2),
    }
    assert inspect("set")["warnings"] == []


def test_a_given_window_and_what_it_flattens():
    write_site("a")
    assert brightness("a", window="0,12000")["dim"] == pytest.approx((64, 64), abs=1)
    assert "8 of the 16 images" in inspect("set", window=[0, 4000])["warnings"][0]
    with pytest.raises(InputError, match="LOW below HIGH"):
        inspect("set", window="400,40")


def test_a_stray_image_neither_sets_the_scale_nor_goes_unnoticed():
    write_site("a", "planes.tif")
    save_image("set/a/dim/stray.png", noise(0)[..., 0].astype(np.uint16) + 5000)
    assert brightness("a")["bright"] == pytest.approx((252, 252), abs=2)
    warning = inspect("set")["warnings"][0]
    assert "are flattened" in warning
    assert "stray.png" in warning


def test_a_model_keeps_its_scale_for_few_images_and_finds_that_of_another_scanner(
    capsys, monkeypatch
):
    write_site("a"), write_site("blue", "12 bits.tif"), write_site("dark", levels=[("dim", 3000)])
    with pytest.raises(InputError, match=r"another scale than the model's.* set window=each"):
        fedcausal_app.run(**RUN | {"target": "blue,dark"})
    run = fedcausal_app.run(**RUN | {"target": "blue,dark"}, window="each")
    assert [test["accuracy"] for test in run.result["tests"].values()] == [1, 1]
    model = fedcausal_app.load(run)
    for site in ("blue", "dark"):
        expected = run.result["tests"][site]["loss"]
        found = fedcausal_app.evaluate(run, f"set/{site}", window="each")
        assert found["loss"] == pytest.approx(expected, rel=1e-4)
    files = sorted(Path("set/a").glob("*/*"))
    alone = [model.predict(Image.open(path))[0].confidence for path in files]
    assert alone == pytest.approx([one.confidence for one in model.predict(files)])
    assert (
        "calibrate the model to this scanner"
        in call_main(capsys, monkeypatch, "predict", run.folder, "set/blue")[1]
    )
    assert "different windows" in " ".join(inspect("set")["warnings"])
    darkened = fedcausal_app.load(run, window="11000,60000").predict("set/a/bright")
    assert {one.label for one in darkened} == {"dim"}


def test_a_python_datasets_arrays_share_a_scale():
    levels = [
        (np.full((8, 8), level, np.uint16), name) for name, level in (("a", 900), ("b", 5000))
    ]
    assert inspect(levels)["windows"] == {"images": [900, 5000]}


def test_a_stored_model_may_read_each_image_by_its_depth_and_colour_in_8_bits():
    save_image("grey.png", np.full((8, 8), 2048, np.uint16))
    reader = Reader(per_image_window=True)
    assert reader.limits(reader.load(Path("grey.png"))) is None
    assert reader.open(Path("grey.png")).getpixel((0, 0)) == (128, 128, 128)
    WRITERS["colour.png"](Path("colour.png"), np.full((8, 8), 2048))
    save_image("bands.png", np.dstack([noise(0), np.zeros((32, 32), np.uint8)]))
    reader = Reader(eight_bit_colour=True)
    assert reader.open(Path("colour.png")).getpixel((0, 0)) == (8, 8, 8)
    assert np.min(reader.open(Path("bands.png"))) == 255


def test_further_pages_and_bands_are_counted():
    water = noise(0) // 32 + np.uint8([20, 40, 70])
    infrared = np.dstack([water, water[..., 0] // 2])
    save_image("set/x/tagged.png", infrared)
    tifffile.imwrite("set/x/4.tif", infrared, photometric="rgb", extrasamples=[0])
    five = np.dstack([infrared, water[..., 0]])
    tifffile.imwrite("set/x/5.tif", five, photometric="minisblack", planarconfig="contig")
    save_image("set/x/pages.tif", water, save_all=True, append_images=[Image.new("L", (9, 9))])
    for path in Path("set/x").iterdir():
        assert np.array_equal(Reader().open(path), water), path
    save_image("set/x/cut out.png", np.dstack([noise(1), np.tri(32, dtype=np.uint8) * 255]))
    pages, bands, _ = inspect("set")["warnings"]  # the last is that one class blocks a run
    assert (pages[:10], "further pages" in pages) == ("1 of the 5", True)
    assert (bands[:10], "no transparency" in bands) == ("3 of the 5", True)


def test_a_strips_end_reaches_the_model():
    for number in range(80):
        pixels = noise(number, (16, 96)) // 8 + 100
        pixels[:, :24] |= np.uint8(255 * (number % 2))
        save_image(f"set/{['grey', 'blue'][number // 40]}/{number % 2}/{number}.png", pixels)
    whole, cropped = (fedcausal_app.run(**RUN, fit=fit) for fit in ("auto", "crop"))
    assert whole.result["tests"]["blue"]["accuracy"] == 1
    assert fedcausal_app.load(whole).evaluate("set/blue")["accuracy"] == 1
    assert cropped.result["tests"]["blue"]["accuracy"] < 0.7
    assert "the crop cuts off their ends" in cropped.result["warnings"][0]
    padded = to_pixels(Image.new("RGB", (60, 20), "white"), Preprocessing(6, 0.5, fit="pad"))
    assert padded[0].tolist() == [[0] * 6] * 2 + [[255] * 6] * 2 + [[0] * 6] * 2
