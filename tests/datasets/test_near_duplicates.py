"""Copies that were saved again, resized, mirrored or turned, and pictures that only look alike."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image
from support import FOLDER_RUN, noise, save_image

import fedcausal_app
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import open_data
from fedcausal_app.planning.resolve import resolve

CHANGES = [
    lambda image: image,
    lambda image: image.resize((64, 64)),
    lambda image: image.resize((200, 160)),
    *(lambda image, how=how: image.transpose(how) for how in Image.Transpose),
]


@pytest.fixture
def copied():
    """Twenty patches of a photograph, and for each a copy as JPEG."""
    photograph = load_sample_image("china.jpg")
    for number in range(20):
        top, left = 220 + 100 * (number % 2), 54 * (number // 2)
        patch = photograph[top : top + 96, left : left + 96]
        save_image(f"set/grey/{number % 2}/{number}.png", patch)
        copy = CHANGES[number % len(CHANGES)](Image.fromarray(patch))
        save_image(f"set/blue/{number % 2}/{number}.jpg", np.asarray(copy), quality=85)


def test_each_copy_is_named_with_its_original(copied):
    sets = fedcausal_app.inspect("set")["duplicates"]["sets"]
    pairs = sorted([int(Path(name).stem) for name in one["files"]] for one in sets)
    assert pairs == [[number, number] for number in range(20)]
    assert not any(one["exact"] for one in sets)
    assert fedcausal_app.inspect("set", near_duplicates=False)["duplicates"]["sets"] == []


def test_copies_in_a_test_are_a_leak(copied):
    with pytest.raises(fedcausal_app.InputError, match="No image is left to test 'blue' on"):
        fedcausal_app.run(**FOLDER_RUN, data="set")


def test_copies_stay_on_one_side_of_a_split(copied):
    site = open_data(resolve({"data": "set", "layout": "*/class"})).load("set", Preprocessing(8))
    held = site.splits["validation"].rows  # a class has ten copies, and then their ten originals
    assert len(held) == 8
    assert {*(held[held % 20 < 10] + 10)} == {*held[held % 20 >= 10]}
    assert "'set' has 20 near copies" in site.notes[-1]


def test_pictures_that_look_alike_are_not_merged():
    digits = load_digits()
    for number, image in enumerate(digits.images[digits.target == 1]):
        large = Image.fromarray((image * 15).astype(np.uint8)).resize((64, 64))
        save_image(f"set/digit/{number}.png", np.asarray(large))
    disc = np.hypot(*np.mgrid[-32:32, -32:32]) < 15
    for number in range(100):
        cell = np.where(disc, 90, 200).astype(np.uint8)[..., None] + noise(number, (64, 64)) // 12
        save_image(f"set/cell/{number}.png", cell)
    save_image("set/cell/tinted.png", cell + np.uint8([10, 0, 0]))
    save_image("set/cell/mirrored.png", cell[:, ::-1])
    (found,) = fedcausal_app.inspect("set")["duplicates"]["sets"]
    assert [Path(name).stem for name in found["files"]] == ["99", "mirrored"]
