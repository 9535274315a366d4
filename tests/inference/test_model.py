import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, FOLDER_RUN

import fedcausal_app
from fedcausal_app import InputError


@pytest.mark.parametrize("backbone", ["cnn", "timm:test_resnet"])
def test_a_moved_model_agrees_with_the_runs_own_test(domains, backbone):
    settings = FOLDER_RUN | {"backbone": backbone, "image_size": 12, "pretrained": False}
    run = fedcausal_app.run(**settings, data=domains)
    expected = run.result["tests"]["blue"]
    shutil.move(run.folder / "model", "moved")
    shutil.rmtree(run)
    metrics = fedcausal_app.load("moved").evaluate(domains / "blue")
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def test_every_kind_of_input_gives_the_same_prediction(trained, domains):
    model, path = fedcausal_app.load(trained), domains / "blue/two/00.png"
    assert model.classes == CLASSES
    array = np.asarray(Image.open(path))
    predictions = model.predict([path, str(path), Image.open(path), array, np.stack([array])])
    assert [prediction.label for prediction in predictions] == ["two"] * 5
    assert np.ptp([prediction.confidence for prediction in predictions]) < 1e-6
    assert len(model.predict(domains / "blue")) == 60
    assert model.predict([]) == []


@pytest.mark.parametrize(
    "image", [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), torch.zeros(3, 8, 8), 5]
)
def test_what_is_not_an_image_is_refused(trained, image):
    with pytest.raises(InputError, match="as an image"):
        fedcausal_app.load(trained).predict(image)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda raw: raw[:-9], "model.safetensors"),
        ("model.safetensors", lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), "its hash"),
        ("model.json", lambda raw: raw[:-9], "model.json"),
        ("model.json", lambda raw: raw.replace(b'"format": 2', b'"format": 3'), "upgrade"),
        ("model.json", lambda raw: raw.replace(b'"classes"', b'"labels"'), "classes"),
    ],
)
def test_a_damaged_model_is_refused(trained, name, damage, message):
    path = Path(shutil.copytree(trained.folder / "model", "model")) / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        fedcausal_app.load("model")
