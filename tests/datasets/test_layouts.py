"""Named levels, masks, and the account of all that a folder's reader passes over."""

from pathlib import Path

import numpy as np
import pytest
from support import call_main, save_image

from fedcausal_app import InputError, inspect
from fedcausal_app.datasets import read_collection
from fedcausal_app.planning.resolve import given_settings


@pytest.mark.parametrize(
    ("layout", "folders", "expected"),
    [
        ("class", "ill/40X", ("ill", "set", "", "")),
        ("class/group", "ill/p1/day 2", ("ill", "set", "", "p1")),
        ("<Patient>/<Label>/<image>", "p1/ill", ("ill", "set", "", "p1")),
        ("class/site", "train/ill/north", ("ill", "north", "train", "")),
        ("site/*/split/class", "north/images/val/ill", ("ill", "north", "val", "")),
    ],
)
def test_layouts(layout, folders, expected):
    save_image(f"set/{folders}/1.png")
    (record,) = read_collection(given_settings({"data": "set", "layout": layout})).records
    assert record[1:5] == expected


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("site/clas", "'clas' is no level"),
        ("site/group", "needs the level 'class'"),
        ("split/class", "'a' is no split"),
        ("*/site/class", "no images laid out as"),
    ],
)
def test_bad_layouts(layout, message):
    save_image("set/a/b/1.png")
    with pytest.raises(InputError, match=message):
        inspect("set", layout=layout)


def test_masks_do_not_train_but_pictures_of_masks_do():
    masks = ["a (1)_mask.png", "a (1)_mask_1.png", "b-Segmentation.png", "masks/b.png"]
    masks += ["mask_7.png", "c_mask.png"]
    for name in [*masks, "a (1).png", "b.jpg", "image_7.png", "c_image.png", "man_mask.png"]:
        save_image(f"set/x/{name}")
    save_image("set/mask/b.jpg")
    found = inspect("set")
    assert found["domains"] == {"set": {"mask": 1, "x": 5}}
    assert {str(Path(name).relative_to(Path("set/x").absolute())) for name in found["ignored"]} == {
        *masks
    }
    save_image("set/x/b_tumour.png", np.eye(32, dtype=np.uint8) * 255)
    warning = inspect("set")["warnings"][0]
    assert "have only one or two colours" in warning
    assert "b_tumour.png" in warning


def test_every_file_and_folder_is_accounted_for(capsys, monkeypatch):
    save_image("set/a/x/1.png"), save_image("set/a/y/1.png")
    for name in ("a/x/notes.txt", "a/.DS_Store", "b/x/1.nii.gz", "c/x/1.png", "labels.csv"):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text("no picture")
    found = inspect("set")
    named = {*found["ignored"], *(one["path"] for one in found["skipped"])}
    files = {str(path) for path in Path("set").absolute().rglob("*") if path.is_file()}
    assert len(files - named) == sum(found["splits"].values()) == 2
    output = call_main(capsys, monkeypatch, "inspect", "set")[1]
    assert f"what is there. For example: {Path('set/b').absolute()}" in output
    assert "No file of 'c' can be read" in output
    assert "labels.csv holds the labels, give that file" in output
