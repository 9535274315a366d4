"""A method joins these tests by being registered.

Runs are costly, so each checks several things, and each of the three tests has its own precision.
"""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import FOLDER_RUN, final_hash, write_domains

import fedcausal_app
from fedcausal_app.experiment import checkpoint
from fedcausal_app.methods import registry

# Each method on each kind of backbone that it is made for.
KINDS = {"trained": ["mlp"], "frozen": ["clip"], "clip": ["clip"], "either": ["mlp", "clip"]}
FAMILIES = {name: registry.load(name).backbone_family for name in registry.METHODS}
CASES = [(name, kind) for name, family in FAMILIES.items() for kind in KINDS[family]]
CASES += [("caufed-clip", "mlp")]
ON_CLIP = [(name, "clip") for name in FAMILIES] + [("fedcausal", "mlp"), ("caufed-clip", "mlp")]


@pytest.fixture(params=CASES, ids="-".join)
def run(request, domains, clip):
    method, kind = request.param
    settings = FOLDER_RUN | {"method": method, "data": domains, "rounds": 6}
    if kind == "clip":
        settings |= {"backbone": f"open_clip:local-dir:{clip}", "image_size": None, "lr": 2e-3}
    if method == "promptfl":
        settings |= {"lr": 0.01}
    return lambda **changes: fedcausal_app.run(**settings | changes)


@pytest.mark.parametrize("run", ON_CLIP, ids="-".join, indirect=True)
def test_it_learns_and_its_saved_model_agrees(run, domains, request):
    method, kind = request.node.callspec.params["run"]
    trains_tower = FAMILIES[method] == "trained"
    done = run(rounds=4 if trains_tower else 6)
    assert not (trains_tower and done.result["frozen"])
    assert done.result["validation"]["accuracy"] > 0.8
    test, again = done.result["tests"]["blue"], fedcausal_app.load(done).evaluate(domains / "blue")
    assert test["accuracy"] > (0.7 if kind == "clip" else 0.8)  # it has seen no blue
    assert again["accuracy"] == test["accuracy"]
    assert again["loss"] == pytest.approx(test["loss"], rel=1e-3, abs=1e-5)


def test_it_learns_in_half_precision(run):
    assert run(precision="fp16").result["validation"]["accuracy"] > 0.8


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


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Two folders in which a source lacks a class. In the second, the target's images are noise."""
    root, rng = tmp_path_factory.mktemp("uneven"), np.random.default_rng(0)
    clean = write_domains(root / "clean", per_class=8)
    shutil.rmtree(clean / "grey" / "one")
    noisy = shutil.copytree(clean, root / "noisy")
    for path in noisy.glob("blue/*/*"):
        Image.fromarray(rng.integers(0, 255, (9, 9, 3), dtype=np.uint8)).save(path)
    return clean, noisy


def test_it_resumes_exactly_ignores_the_target_and_takes_awkward_batches(
    run, uneven, request, monkeypatch
):
    # A batch of three gives micro-batches of two images and of one.
    settings = {"rounds": 2, "local_steps": 1, "batch_size": 3, "micro_batch": 2, "clients": 3}
    settings |= {"precision": "bf16"}
    method, kind = request.node.callspec.params["run"]
    if method != "feddg-ga":  # it needs every site
        settings |= {"fraction_train": 0.66}  # two of three, so one trains in both rounds
    if kind == "mlp":
        settings |= {"backbone": "cnn", "augment": "standard"}
    first = run(**settings, data=uneven[0]).result
    assert first["classes"] == ["one", "two", "zero"]
    assert np.isfinite(first["tests"]["blue"]["loss"])

    before = torch.manual_seed(123).get_state()
    again = stopped_and_resumed(run, settings | {"data": uneven[1]}, monkeypatch).result
    assert torch.equal(torch.get_rng_state(), before)
    for key in ("final_weights_sha256", "selected_weights_sha256", "validation", "choices"):
        assert first[key] == again[key]
    assert first["tests"] != again["tests"]


def test_the_seed_and_the_precision_each_change_the_weights(domains):
    changes = [{}, {"seed": 1}, {"precision": "bf16"}, {"precision": "fp16"}]
    runs = [fedcausal_app.run(**FOLDER_RUN | change, data=domains) for change in changes]
    assert len(set(map(final_hash, runs))) == len(changes)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns_on_a_gpu(run, domains, precision):
    done = run(profile="gpu", precision=precision)
    assert done.result["sites"]["grey"]["device"] == "cuda"
    assert done.result["validation"]["accuracy"] > 0.8
    for device in ("cuda", "cpu"):
        accuracy = fedcausal_app.load(done, device).evaluate(domains / "blue")["accuracy"]
        assert accuracy == pytest.approx(done.result["tests"]["blue"]["accuracy"], abs=0.02)
