"""A method joins these tests by being registered."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import FOLDER_RUN, final_hash

import fedcausal_app
from fedcausal_app.experiment import checkpoint
from fedcausal_app.methods import registry

# Each method on each kind of backbone that it is made for.
KINDS = {"trained": ["mlp"], "frozen": ["clip"], "clip": ["clip"], "either": ["mlp", "clip"]}
FAMILIES = {name: registry.load(name).backbone_family for name in registry.METHODS}
CASES = [(name, kind) for name, family in FAMILIES.items() for kind in KINDS[family]]
CASES += [("caufed-clip", "mlp")]
ON_CLIP_TOO = [name for name, family in FAMILIES.items() if family == "trained"]


@pytest.fixture(params=CASES, ids="-".join)
def run(request, domains, clip):
    method, kind = request.param
    settings = FOLDER_RUN | {"method": method, "data": domains, "rounds": 6}
    if kind == "clip":
        settings |= {"backbone": f"open_clip:local-dir:{clip}", "image_size": None, "lr": 2e-3}
    if method == "promptfl":
        settings |= {"lr": 0.01}
    return lambda **changes: fedcausal_app.run(**settings | changes)


def test_it_learns_and_its_saved_model_agrees(run, domains):
    done = run()
    test = done.result["tests"]["blue"]
    assert done.result["validation"]["accuracy"] > 0.8
    assert test["accuracy"] > (0.7 if done.result["frozen"] else 0.8)  # it has seen no blue
    again = fedcausal_app.load(done).evaluate(domains / "blue")
    assert again["accuracy"] == test["accuracy"]
    assert again["loss"] == pytest.approx(test["loss"], rel=1e-3, abs=1e-5)


def stopped_and_resumed(run, settings, monkeypatch):
    """Stopped before its last round is committed, so that the sites are a round ahead."""
    save = checkpoint.save_checkpoint

    def failing(folder, run_id, history):
        if history.rounds_done == settings["rounds"] or history.unscored is None:
            raise KeyboardInterrupt
        save(folder, run_id, history)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_checkpoint", failing)
        with pytest.raises(KeyboardInterrupt):
            run(**settings, out="stopped")
    return fedcausal_app.resume("stopped", progress=False)


def test_it_repeats_and_resumes_exactly_on_a_stream_of_its_own(run, request, monkeypatch):
    settings = {"rounds": 2, "clients": 4, "fraction_train": 0.75, "batch_size": 8}
    if "feddg-ga" in request.node.name:  # it needs every site
        del settings["fraction_train"]
    if request.node.callspec.params["run"][1] == "mlp":
        settings |= {"backbone": "cnn", "augment": "standard"}
    first = run(**settings)
    before = torch.manual_seed(123).get_state()
    again = stopped_and_resumed(run, settings, monkeypatch)
    assert torch.equal(torch.get_rng_state(), before)
    assert final_hash(first) == final_hash(again)
    if first.result["method"] != "zero-shot":
        assert final_hash(first) != final_hash(run(**settings, seed=1))


@pytest.mark.parametrize("method", ON_CLIP_TOO)
def test_it_trains_a_clip_image_tower(on_clip, method):
    result = on_clip(method=method, rounds=4, lr=2e-3).result
    assert not result["frozen"]
    assert result["validation"]["accuracy"] > 0.8


def test_it_ignores_the_target(run, domains):
    noisy, rng = Path(shutil.copytree(domains, "noisy")), np.random.default_rng(0)
    for path in noisy.glob("blue/*/*"):
        Image.fromarray(rng.integers(0, 255, (9, 9, 3), dtype=np.uint8)).save(path)
    clean, other = (run(data=data, rounds=2).result for data in (domains, noisy))
    for key in ("final_weights_sha256", "selected_weights_sha256", "validation", "choices"):
        assert clean[key] == other[key]
    assert clean["tests"] != other["tests"]


def test_it_learns_in_mixed_precision(run):
    results = [run(precision=precision).result for precision in ("bf16", "fp16")]
    assert all(result["validation"]["accuracy"] > 0.8 for result in results)
    assert len({(one["final_weights_sha256"], one["validation"]["loss"]) for one in results}) == 2


def test_it_takes_one_image_at_a_time_and_a_site_that_lacks_a_class(run, domains):
    uneven = Path(shutil.copytree(domains, "uneven"))
    shutil.rmtree(uneven / "grey" / "one")
    result = run(data=uneven, batch_size=2, micro_batch=1, rounds=2).result
    assert result["classes"] == ["one", "two", "zero"]
    assert np.isfinite(result["tests"]["blue"]["loss"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns_on_a_gpu(run, domains, precision):
    done = run(profile="gpu", precision=precision)
    assert done.result["sites"]["grey"]["device"] == "cuda"
    assert done.result["validation"]["accuracy"] > 0.8
    for device in ("cuda", "cpu"):
        accuracy = fedcausal_app.load(done, device).evaluate(domains / "blue")["accuracy"]
        assert accuracy == pytest.approx(done.result["tests"]["blue"]["accuracy"], abs=0.02)
