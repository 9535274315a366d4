import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import CLASSES, ROOT, call_main

import fedcausal_app
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets.images.resize import to_pixels
from fedcausal_app.models.resize import crop_and_resize

WITHOUT_US = """
import json, sys
sys.modules["torch"] = sys.modules["fedcausal_app"] = None
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
outputs = session.run(None, {"images": numpy.load("images.npy")})
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
print(json.dumps([classes, *(output.tolist() for output in outputs)]))
"""
sides = st.integers(1, 70)
fits = st.sampled_from(["own", "auto", "crop", "squeeze", "pad"])


@settings(max_examples=150)
@given(sides, sides, sides, st.sampled_from([1, 0.875]), st.booleans(), st.booleans(), fits)
def test_the_resize_gives_pillows_bytes(height, width, size, crop, is_cubic, squeeze, fit):
    kind = "bicubic" if is_cubic else "bilinear"
    preprocessing = Preprocessing(size, crop, kind, squeeze=squeeze, fit=fit)
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    resized = crop_and_resize(torch.from_numpy(image)[None], preprocessing)[0].numpy()
    assert np.array_equal(resized, to_pixels(Image.fromarray(image), preprocessing))


@pytest.mark.parametrize("kind", ["trained", "frozen, with views"])
def test_onnx_agrees_without_torch(kind, trained, on_clip, domains, capsys, monkeypatch):
    run = trained if kind == "trained" else on_clip(predict_views=2, rounds=0)
    arguments = "export", run.folder, "--format", "onnx", "--out", "model.onnx"
    assert call_main(capsys, monkeypatch, *arguments)[0] == 0
    assert "exists" in call_main(capsys, monkeypatch, *arguments)[2]
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()

    paths = sorted(domains.glob("*/*/*"))
    images = np.stack([Image.open(path).resize((31, 22)) for path in paths])
    np.save("images.npy", images)
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_US])
    classes, probabilities, unfamiliar = json.loads(output)
    expected = fedcausal_app.load(run, "cpu").predict(images)
    assert (classes, unfamiliar) == (CLASSES, [one.unfamiliar for one in expected])
    np.testing.assert_allclose(probabilities, [one.probabilities for one in expected], atol=1e-4)


def test_the_model_card_gives_counts_and_results_but_no_path(trained, domains):
    card = (trained.folder / "model" / "README.md").read_text()
    assert "2 sites trained, on 96 images." in card
    assert f"| test blue | {trained.result['tests']['blue']['accuracy']:.1%} |" in card
    assert str(domains) not in card
