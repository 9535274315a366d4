"""In these files a bird's red is its species, its green its number, and a blue of 255 is water."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import open_data
from fedcausal_app.planning.resolve import resolve

SPECIES = [f"{n:03}.{'Gull' if n < 10 else 'Wren'}" for n in range(20)]
BIRDS = [(kind, number) for kind in range(20) for number in range(40)]


def save(path, colour, size=(4, 4)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path, "PNG")


def official():
    lines = ["img_id,img_filename,y,split,place,place_filename"]
    for kind, number in BIRDS:
        name, place = f"{SPECIES[kind]}/{number}.jpg", number % 2
        save(f"waterbirds_v1.0/{name}", (kind, number, 255 * place))
        lines.append(
            f"{len(lines)},{name},{int(kind < 10)},{2 if number < 20 else number % 3 % 2},{place},x"
        )
    Path("waterbirds_v1.0/metadata.csv").write_text("\n".join(lines))


def parts():
    mask = Image.new("L", (4, 4))
    mask.putpixel((0, 0), 255)
    for kind, number in BIRDS:
        save(f"CUB_200_2011/images/{SPECIES[kind]}/{number}.jpg", (kind, number, 99))
        Path("segmentations", SPECIES[kind]).mkdir(parents=True, exist_ok=True)
        mask.save(f"segmentations/{SPECIES[kind]}/{number}.png")
    names = [f"{index} {SPECIES[kind]}/{number}.jpg" for index, (kind, number) in enumerate(BIRDS)]
    Path("CUB_200_2011/images.txt").write_text("\n".join(names))
    flags = [f"{index} {int(number >= 20)}" for index, (_, number) in enumerate(BIRDS)]
    Path("CUB_200_2011/train_test_split.txt").write_text("\n".join(flags))
    for place, kind in enumerate(
        ["b/bamboo_forest", "f/forest/broadleaf", "o/ocean", "l/lake/natural"]
    ):
        save(f"data_large/{kind}/1.jpg", (0, 0, 255 * (place >= 2)), (9, 6))


def birds_and_agreement(*splits):
    pixels = np.concatenate([split.inputs(slice(None)) for split in splits])
    labels = np.concatenate([split.labels for split in splits])
    assert np.array_equal(labels, pixels[:, 0, 0, 0] < 10)
    return [tuple(bird) for bird in pixels[:, :2, 0, 0].tolist()], (
        pixels[:, 2, 3, 3] == 255
    ) == labels


@pytest.mark.parametrize(
    ("card", "write"), [("waterbirds", official), ("waterbirds-rebuilt", parts)]
)
def test_the_papers_protocol_at_any_p(card, write, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCAUSAL_DATA", str(tmp_path))
    write()
    data = open_data(resolve({"data": card, "clients": 2, "source-p": 0.8, "test-p": "0,0.35,1"}))
    used, species = [], []
    for site in data.sources:
        birds, agrees = birds_and_agreement(*data.load(site, Preprocessing(4)).splits.values())
        assert agrees.mean() == pytest.approx(0.8, abs=0.02)
        used += birds
        species.append({kind for kind, _ in birds})
    shared = species[0] & species[1]
    assert (sum(kind >= 10 for kind in shared), sum(kind < 10 for kind in shared)) == (4, 6)
    assert len(species[0] | species[1]) == 20
    assert len(used) == len(set(used)) == (400 if write is parts else pytest.approx(250, abs=6))
    assert min(number for _, number in used) >= 20

    tests = data.load("test", Preprocessing(4)).splits
    assert list(tests) == ["p=0.0", "p=0.35", "p=1.0"]
    for p, split in zip([0, 0.35, 1], tests.values(), strict=True):
        birds, agrees = birds_and_agreement(split)
        assert agrees.mean() == pytest.approx(p)
        assert len(birds) == len(set(birds)) == (400 if write is parts else 200)
        assert max(number for _, number in birds) < 20
