import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image
from support import QUICK

import fedcausal_app
from fedcausal_app.datasets.images.corruptions import CORRUPTIONS, corrupt

PHOTO = Image.fromarray(load_sample_image("flower.jpg")).resize((32, 32))


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_corruption_repeats_and_grows_with_severity(name):
    mild, severe, again = (np.asarray(corrupt(PHOTO, name, level), int) for level in (1, 5, 5))
    assert np.array_equal(severe, again)
    assert 0 < np.abs(mild - PHOTO).mean() < np.abs(severe - PHOTO).mean() < 80


def test_the_card_tests_each_corruption_of_the_test_images_alone(tmp_path, monkeypatch, domains):
    monkeypatch.setenv("FEDCAUSAL_DATA", str(tmp_path))
    (tmp_path / "cifar10").mkdir()
    for part, domain in (("train", "grey"), ("test", "blue")):
        (tmp_path / "cifar10" / part).symlink_to(domains / domain)
    settings = QUICK | {"method": "fedavg", "backbone": "mlp", "clients": 2}
    clean, corrupted = (
        fedcausal_app.run(**settings, data=card).result for card in ("cifar10", "cifar10-corrupted")
    )
    assert clean["final_weights_sha256"] == corrupted["final_weights_sha256"]
    assert {name: test["count"] for name, test in corrupted["tests"].items()} == dict.fromkeys(
        ["test", *CORRUPTIONS], 60
    )
