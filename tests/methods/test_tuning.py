"""`tune=lora` and `tune=last-blocks`."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import QUICK, TappedGrid, final_hash, rounds_of, run_on_grid, weights_of

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.common.arrays import select
from fedcausal_app.inference.export import export_onnx
from fedcausal_app.methods import registry
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.tuning import TunedBackbone
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings import Settings
from fedcausal_app.stored.arrays import read_arrays

KINDS = ["lora", "last-blocks"]
NAMED = {"interventions": "zoom:0.5,gamma", "average_views": 1}  # which spares the choosing
TRAINING = [name for name in registry.METHODS if registry.load(name).backbone_family == "trained"]


@pytest.fixture(params=["open_clip", "hf", "timm:test_vit", "timm:test_resnet"])
def pretrained(request, clip, hf_clip):
    folders = {"open_clip": clip, "hf": hf_clip}
    if folder := folders.get(request.param):
        return lambda: build_backbone(f"{request.param}:local-dir:{folder}", pretrained=True)

    def build():
        torch.manual_seed(0)
        backbone = build_backbone(request.param, 32)
        for name, parameter in backbone.named_parameters():  # a ResNet's last scales start at 0
            parameter.data += 0.1 * ("bn" in name)
        return backbone

    return build


@pytest.mark.parametrize("tune", KINDS)
def test_it_starts_as_the_pretrained_network_and_holds_only_changes(pretrained, tune):
    plain = pretrained().eval()
    tuned = TunedBackbone(pretrained(), tune, 2, 2).train()
    images = torch.rand(4, 3, *[plain.preprocessing.size] * 2)
    torch.testing.assert_close(tuned(images), plain(images), atol=1e-5, rtol=1e-4)
    assert not any(one.any() for one in tuned.state_dict().values())

    (tuned(images) @ torch.randn(tuned.width)).sum().backward()
    reached = {name for name, one in tuned.named_parameters() if one.grad is not None}
    assert reached == tuned.state_dict().keys()
    with pytest.raises(RuntimeError, match="Missing key"):
        tuned.load_state_dict({})


def test_features_and_gradients_are_those_of_pefts_own_layers(pretrained):
    tuned = TunedBackbone(pretrained(), "lora", 16, 2)
    trained = [one for one in tuned.parameters() if one.requires_grad]
    for parameter in trained:
        parameter.data.normal_(std=0.05)
    images, pull = torch.rand(4, 3, *[tuned.preprocessing.size] * 2), torch.randn(tuned.width)

    def results(features):
        return [features, *torch.autograd.grad((features @ pull).sum(), trained)]

    ours = results(tuned(images))
    for layer in tuned.modules():
        vars(layer).pop("forward", None)
    theirs = results(Backbone.forward(tuned, images))  # with PyTorch's own attention too
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_the_mean_of_loras_is_the_mean_of_their_layers(pretrained):
    def merged(changes):
        tuned = TunedBackbone(pretrained(), "lora", 16, 2)
        tuned.load_state_dict(changes(tuned.state_dict()))
        tuned.merge()
        return torch.cat([p.flatten() for n, p in tuned.named_parameters() if "lora_" not in n])

    def draw(seed):
        random = torch.Generator().manual_seed(seed)
        return lambda zeros: {n: torch.randn(z.shape, generator=random) for n, z in zeros.items()}

    def mean(zeros):
        first, second = draw(1)(zeros), draw(2)(zeros)
        return {name: (first[name] + second[name]) / 2 for name in zeros}

    first, second = merged(draw(1)), merged(draw(2))
    assert not torch.allclose(first, second)
    torch.testing.assert_close(merged(mean), (first + second) / 2)


def test_the_last_blocks_are_the_last():
    settings = Settings.from_flat({"tune": "last-blocks", "tuned-blocks": 3})
    names = TunedBackbone(
        build_backbone("timm:resnet18", 32), settings.tune, 16, settings.tuned_blocks
    ).state_dict()
    assert {".".join(name.split(".")[1:3]) for name in names} == {
        "layer3.1",
        "layer4.0",
        "layer4.1",
    }


@pytest.mark.parametrize("method", [*TRAINING, "caufed-clip"])
def test_each_method_that_trains_a_backbone_trains_lora(on_clip, method):
    run = on_clip(method=method, tune="lora", lr=5e-3, rounds=3, validate_every=1)
    inside = select_backbone(weights_of(run))
    assert all("lora_B" in name and array.any() for name, array in inside.items())
    assert inside
    assert run.result["validation"]["accuracy"] > 0.7


def select_backbone(weights):
    return {name: array for name, array in weights.items() if name.startswith("backbone.")}


@pytest.mark.parametrize("tune", KINDS)
def test_it_resumes_exactly_and_its_model_and_export_agree(on_clip, domains, tune):
    everything = "mirror,rotation:0.5,zoom:0.5,stain,blur,noise,gamma,borders,marks,compression"
    settings = {"tune": tune, "interventions": everything if tune == "lora" else "gamma"}
    settings |= {"average_views": 1, "lr_schedule": "constant", "validate_every": 1}
    short, whole = (on_clip(method="fedcausal", **settings, rounds=count) for count in (1, 3))
    assert final_hash(fedcausal_app.resume(short, rounds=3, progress=False)) == final_hash(whole)
    assert whole.result["selected_round"] > 0

    model = fedcausal_app.load(whole, "cpu")
    loss = model.evaluate(domains / "blue")["loss"]
    assert loss == pytest.approx(whole.result["tests"]["blue"]["loss"], rel=1e-3)
    export_onnx(whole.folder, Path("model.onnx"), None, False)
    images = np.stack([Image.open(path) for path in sorted(domains.glob("blue/*/*"))])
    found = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images})[0]
    expected = [one.probabilities for one in model.predict(images)]
    np.testing.assert_allclose(found, expected, atol=5e-3)


def test_the_model_is_the_running_average_of_the_rounds(on_clip):
    def last(rounds, part, average=True):
        settings = {"tune": "lora", "lr_schedule": "constant", "fedcausal": {"average": average}}
        run = on_clip(method="fedcausal", **settings, **NAMED, rounds=rounds)
        stored = read_arrays(run.folder / f"checkpoint/round-{rounds:06}.safetensors")
        return np.concatenate([a.ravel() for _, a in sorted(select(stored, part).items())])

    expected = np.average([last(n, "memory/latest") for n in (1, 2, 3)], axis=0, weights=[2, 6, 12])
    np.testing.assert_allclose(last(3, "memory/average"), expected, atol=1e-6)
    np.testing.assert_allclose(
        last(2, "memory/average", False), last(2, "memory/latest"), atol=1e-6
    )


@pytest.mark.parametrize(("lr", "kept"), [(1e-9, 1), (1, 0)])
def test_the_start_is_kept_only_if_tuning_is_clearly_worse(on_clip, lr, kept):
    run = on_clip(method="fedcausal", tune="lora", **NAMED, lr=lr, rounds=1)
    assert run.result["selected_round"] == kept


def test_no_pretrained_weight_travels_and_secure_sums_give_the_same(domains, clip):
    settings = QUICK | {"data": domains, "target": "blue", "method": "fedcausal", **NAMED}
    settings |= {"backbone": f"open_clip:local-dir:{clip}", "tune": "lora", "lora_rank": 2}
    settings |= {"rounds": 1, "validate_every": 1}
    plain, _ = run_on_grid(grid := TappedGrid(), **settings)
    network = build_backbone(settings["backbone"], pretrained=True)
    assert "query.frozen" not in {message.metadata.message_type for message in grid.traffic}
    each = rounds_of(plain)[-1]["bytes"]["down"] / 3  # the round, and two questions for the head
    assert each < sum(one.nbytes for one in network.parameters()) / 2

    secure = fedcausal_app.run(**settings, secure_aggregation=True)
    both = [
        read_arrays(run.folder / "checkpoint/round-000001.safetensors") for run in (plain, secure)
    ]
    for name, array in select(both[0], "weights").items():
        np.testing.assert_allclose(select(both[1], "weights")[name], array, atol=2e-3)


def test_what_cannot_be_tuned_is_refused_or_left_frozen(clip):
    with pytest.raises(InputError, match="needs a pretrained backbone"):
        fedcausal_app.run(**QUICK, method="fedavg", backbone="mlp", tune="lora")
    given = {"tune": "lora", "backbone": f"open_clip:local-dir:{clip}", "data": "images"}
    assert resolve(given | {"method": "fed3r"}).trained_part == "head"
    assert resolve(given | {"method": "fedavg", "frozen": True}).trained_part == "lora"
    assert resolve(given | {"tune": "auto", "frozen": False}).trained_part == "all"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_tunes_on_a_gpu(on_clip, precision):
    run = on_clip(method="fedcausal", tune="lora", profile="gpu", precision=precision, rounds=4)
    assert run.result["validation"]["accuracy"] > 0.8


def test_a_run_that_stopped_before_any_score_hands_on_its_tuning(on_clip, domains, clip):
    settings = QUICK | {"data": domains, "target": "blue", "method": "fedcausal", **NAMED}
    settings |= {"backbone": f"open_clip:local-dir:{clip}", "tune": "lora", "rounds": 4}

    def stop_in_round_3(replies):
        if Path("stopped/checkpoint/round-000002.safetensors").exists():
            raise KeyboardInterrupt
        return replies

    with pytest.raises(KeyboardInterrupt):
        run_on_grid(TappedGrid(alter=stop_in_round_3), **settings, out="stopped")
    again = fedcausal_app.run(**settings | {"rounds": 0, "start_from": "stopped"})
    assert all(array.any() for array in select_backbone(weights_of(again)).values())
