"""An image's answer depends on the model and that image alone."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import FOLDER_RUN, QUICK, save_image

import fedcausal_app
from fedcausal_app.methods import registry

VIEWS = [
    {"method": "fedcausal", "predict_views": 4},
    {"method": "fedcausal", "interventions": "stain,zoom,gamma,noise", "average_views": 4},
    {"method": "fedavg", "interventions": "stain,zoom,blur", "average_views": 3, "frozen": True},
]


def probabilities(model, images):
    return np.array([one.probabilities for one in model.predict(images)])


def assert_each_stands_alone(model, folder):
    paths = sorted(Path(folder).glob("*/*"))
    together = probabilities(model, paths)
    alone = [probabilities(model, path)[0] for path in paths[::7]]
    np.testing.assert_allclose(alone, together[::7], atol=1e-4)


@pytest.mark.parametrize("settings", VIEWS, ids=range(len(VIEWS)))
def test_one_changed_pixel_hardly_moves_an_average_over_views(settings, on_clip, domains):
    model = fedcausal_app.load(on_clip(**settings, rounds=1))
    assert model.views.predict >= 3
    images = np.stack([Image.open(path) for path in sorted(domains.glob("blue/*/*"))])
    changed = images.copy()
    changed[:, 8, 8] ^= 1
    np.testing.assert_allclose(
        probabilities(model, changed), probabilities(model, images), atol=0.02
    )
    assert_each_stands_alone(model, domains / "blue")


@pytest.mark.parametrize("name", [name for name in registry.METHODS if name != "local"])
def test_no_methods_answer_depends_on_the_batch(name, domains, clip):
    settings = FOLDER_RUN
    if registry.load(name).backbone_family != "trained":
        settings = QUICK | {"target": "blue", "backbone": f"open_clip:local-dir:{clip}"}
    run = fedcausal_app.run(**settings | {"method": name, "rounds": 1}, data=domains)
    assert_each_stands_alone(fedcausal_app.load(run), domains / "blue")


@pytest.mark.parametrize("secure", [False, True])
def test_a_deep_images_answer_does_not_depend_on_its_neighbours(secure):
    rng = np.random.default_rng(0)
    for site in "abc":
        for label, level in (("dim", 3000), ("bright", 12000)):
            for number in range(8):
                values = rng.normal(level, 50, (16, 16)).astype(np.uint16)
                save_image(f"set/{site}/{label}/{number}.png", values)
    settings = FOLDER_RUN | {"method": "fedavg", "rounds": 4, "local_steps": 10, "target": "c"}
    model = fedcausal_app.load(fedcausal_app.run(**settings, data="set", secure_aggregation=secure))
    glaring = save_image("glaring.png", rng.normal(60000, 50, (16, 16)).astype(np.uint16))
    for path in sorted(Path("set/c").glob("*/0.png")):
        (alone,), (beside, _) = model.predict(path), model.predict([path, glaring])
        assert alone.label == beside.label == path.parent.name
        assert alone.confidence == pytest.approx(beside.confidence, abs=1e-5)


def test_adapt_says_when_it_changed_nothing(trained, domains, succeed):
    shutil.copytree(domains / "blue" / "one", "one class")
    plain, adapted = (
        fedcausal_app.load(trained, adapt=adapt).predict("one class") for adapt in (False, True)
    )
    assert [one.label for one in plain] == [one.label for one in adapted]
    assert not any(one.adapted for one in adapted)
    rows = succeed("predict", trained.folder, "one class", "--adapt").splitlines()
    assert {row.rpartition(",")[2] for row in rows if "one class" in row} == {"false"}
