"""A method joins these tests by being registered."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import FOLDER_RUN, final_hash, quick_run

import fedcausal_app
from fedcausal_app.methods import registry

pytestmark = pytest.mark.parametrize("method", registry.METHODS)


def test_it_learns(method, domains):
    run = fedcausal_app.run(**FOLDER_RUN | {"rounds": 6}, method=method, data=domains)
    assert run.result["tests"]["blue"]["accuracy"] > 0.8


def test_it_repeats_exactly_and_leaves_the_callers_random_stream_alone(method):
    first = quick_run(method=method, backbone="cnn", augment="standard")
    before = torch.manual_seed(123).get_state()
    again = quick_run(method=method, backbone="cnn", augment="standard")
    assert torch.equal(torch.get_rng_state(), before)
    assert final_hash(first) == final_hash(again)
    other_seed = quick_run(method=method, backbone="cnn", augment="standard", seed=1)
    assert final_hash(first) != final_hash(other_seed)


def test_it_ignores_the_target(method, domains):
    noisy, rng = Path(shutil.copytree(domains, "noisy")), np.random.default_rng(0)
    for path in noisy.glob("blue/*/*"):
        Image.fromarray(rng.integers(0, 255, (9, 9, 3), dtype=np.uint8)).save(path)
    clean, other = (
        fedcausal_app.run(**FOLDER_RUN, method=method, data=data).result
        for data in (domains, noisy)
    )
    for key in ("final_weights_sha256", "selected_weights_sha256", "validation"):
        assert clean[key] == other[key]
    assert clean["tests"] != other["tests"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_learns_in_mixed_precision(method, domains, precision):
    settings = FOLDER_RUN | {"rounds": 6, "method": method, "data": domains}
    mixed = fedcausal_app.run(**settings, precision=precision)
    assert mixed.result["validation"]["accuracy"] > 0.8
    assert final_hash(mixed) != final_hash(fedcausal_app.run(**settings))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns_on_a_gpu(method, domains, precision):
    settings = FOLDER_RUN | {"rounds": 6, "profile": "gpu", "augment": "standard"}
    run = fedcausal_app.run(**settings, method=method, data=domains, precision=precision)
    result = run.result
    assert result["sites"]["grey"]["device"] == "cuda"
    assert result["validation"]["accuracy"] > 0.8
    for device in ("cuda", "cpu"):
        scores = fedcausal_app.load(run, device).evaluate(domains / "blue")
        assert scores["accuracy"] == result["tests"]["blue"]["accuracy"]
