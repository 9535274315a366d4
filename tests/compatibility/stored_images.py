"""The images of the stored runs. They are made anew for each test, and are the same every time."""

import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pydicom
import tifffile
from PIL import Image
from sklearn.datasets import load_digits


def write_images(root):
    write_digits(root / "digits")
    write_odd_images(root / "odd")


def write_digits(root):
    digits = load_digits()
    inks = {"blue": (0.4, 0.4, 1), "grey": (1, 1, 1), "yellow": (1, 1, 0.2)}
    for (order, site), (digit, name) in product(enumerate(inks), enumerate(["zero", "one"])):
        for index, image in enumerate(digits.images[digits.target == digit][order::3][:30]):
            pixels = (image[..., None] / 16 * 255 * inks[site]).astype(np.uint8)
            save(root / site / name / f"{index:02}.png", pixels.repeat(2, 0).repeat(2, 1))


def write_odd_images(root):
    """Files of each kind that the releases read, label or split in different ways."""
    rows = ["path,label,hospital,site"]
    for site, label, number in product(("blue", "grey"), "xy", range(4)):
        random = np.random.RandomState([ord(site[0]), ord(label), number])
        folder, pixels = root / site / label, random.randint(0, 256, (32, 80, 3), np.uint8)
        save(folder / f"{number}.png", pixels)
        save(folder / f"{number}_mask.png", pixels[:, ::-1])
        save(folder / f"{number} deep.png", pixels[..., 0].astype(np.uint16) * 2 ** (number + 1))
        save(folder / f"{number} bands.tif", np.dstack([pixels, pixels[..., 0] // 2]))
        tifffile.imwrite(folder / f"{number} colour.tif", pixels.astype(np.uint16) * 16)
        rows.append(f"{site}/{label}/{number}.png,{label},h{number % 2},{site}")
    for name in ("scan.dcm", "IM0001"):
        shutil.copy(Path(pydicom.__file__).parent / "data/test_files/CT_small.dcm", folder / name)
    (root / "labels.csv").write_text("\n".join([*rows, "scan,y,h0,grey"]))
    shutil.copy(root / "labels.csv", root / "metadata.csv")


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
