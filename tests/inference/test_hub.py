"""`export --format hub`, and `hf:ORG/NAME` in place of a model's folder."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from support import QUICK, put_in_hub_cache

import fedcausal_app
from fedcausal_app import InputError

pytestmark = pytest.mark.usefixtures("empty_hub")


def test_a_model_from_the_hub_works_wherever_one_is_read(hf_clip, domains, succeed):
    put_in_hub_cache(hf_clip, "org/clip")
    settings = QUICK | {"data": domains, "target": "blue", "method": "fedavg", "frozen": True}
    run = fedcausal_app.run(**settings, backbone=f"hf:local-dir:{hf_clip}")
    with pytest.raises(InputError, match="--backbone"):
        fedcausal_app.export(run, "shared", format="hub")
    succeed("export", run.folder, "--format=hub", "--out=shared", "--backbone=hf:org/clip")
    card = ModelCard.load("shared/README.md")
    assert (card.data.pipeline_tag, card.data.base_model) == ("image-classification", "org/clip")
    assert "## Limits" in card.text
    for file in Path("shared").iterdir():
        assert str(hf_clip.parent).encode() not in file.read_bytes()

    put_in_hub_cache("shared", "org/digits")
    shutil.rmtree("shared")
    images = domains / "blue"
    assert succeed("predict", "hf:org/digits", images) == succeed("predict", run.folder, images)
    fedcausal_app.calibrate("hf:org/digits", images, "calibrated")
    assert fedcausal_app.write_report("hf:org/digits", images=images).is_file()
    again = settings | {"backbone": "hf:org/clip", "start_from": "hf:org/digits", "rounds": 0}
    weights = fedcausal_app.run(**again).result["final_weights_sha256"]
    assert weights == run.result["final_weights_sha256"]
    with pytest.raises(InputError, match="stay there"):
        fedcausal_app.export("calibrated", "shared", format="hub")


def test_a_missing_model_is_named():
    with pytest.raises(InputError, match="Cannot get the model hf:org/none"):
        fedcausal_app.load("hf:org/none")


def test_a_large_onnx_export_has_its_weights_beside_it(trained, domains, monkeypatch):
    import numpy as np
    import onnxruntime
    from PIL import Image

    monkeypatch.setattr("fedcausal_app.inference.export._MOST_BYTES", 0)
    file, image = fedcausal_app.export(trained, "out/big.onnx"), domains / "blue/one/00.png"
    assert sorted(path.name for path in file.parent.iterdir()) == ["big.onnx", "big.onnx.data"]
    pixels = np.asarray(Image.open(image))[None]
    answer = onnxruntime.InferenceSession(file).run(["probabilities"], {"images": pixels})[0]
    expected = fedcausal_app.load(trained).predict(image)[0].probabilities
    assert answer[0] == pytest.approx(expected, abs=1e-4)
