import pytest
import torch
from torch import nn

import fedcausal_app
from fedcausal_app.common.hardware import autocast, has_onednn
from fedcausal_app.errors import InputError
from fedcausal_app.models import int8
from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.models.quick import quicken

CPU = torch.device("cpu")
needs_x86 = pytest.mark.skipif(not has_onednn(), reason="int8 needs an x86 CPU")


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03), ("int8", 0.05)]
)
@pytest.mark.parametrize("name", ["open_clip", "hf", "timm:test_vit", "timm:test_convnext"])
def test_a_quickened_encoder_gives_the_same_features(name, precision, tolerance, clip, hf_clip):
    torch.manual_seed(0)
    if folder := {"open_clip": clip, "hf": hf_clip}.get(name):
        backbone = build_backbone(f"{name}:local-dir:{folder}", pretrained=True).eval()
    else:
        backbone = build_backbone(name, 32).eval()
    images = torch.rand(5, 3, *[backbone.preprocessing.size] * 2)
    expected = backbone(images)
    quicken(backbone, CPU, precision)
    assert backbone(images).requires_grad
    torch.testing.assert_close(backbone(images), expected, atol=1e-4, rtol=1e-4)
    with torch.no_grad(), autocast(CPU, precision):
        assert (backbone(images) - expected).norm() < tolerance * expected.norm()


@needs_x86
def test_int8_survives_a_large_channel_and_keeps_tokens_apart():
    torch.manual_seed(0)
    layer, sizes, tokens = nn.Linear(64, 32), torch.ones(64), torch.randn(2, 20, 64)
    sizes[0] = 1000
    with torch.no_grad():
        layer.weight[:, 0] /= 1000
        tokens *= sizes
        expected = layer(tokens)

    def error(sizes):
        return (int8.quantised(layer, sizes)(tokens) - expected).norm() / expected.norm()

    assert error(sizes) < 0.02 < error(torch.ones(64)) / 3
    quick = int8.quantised(layer, sizes)
    beside_a_large_one = quick(torch.stack([tokens[0], 1e4 * tokens[1]]))[0]
    torch.testing.assert_close(beside_a_large_one, quick(tokens[:1])[0])
    assert torch.equal(quick(torch.zeros(1, 64))[0], layer.bias)


@needs_x86
def test_a_model_that_was_tested_in_int8_predicts_in_it(on_clip, domains):
    run = on_clip(method="fed3r", precision="int8")
    loss = run.result["tests"]["blue"]["loss"]
    own, exact = (fedcausal_app.load(run, precision=one) for one in ("auto", "fp32"))
    assert own.evaluate(domains / "blue")["loss"] == pytest.approx(loss, rel=1e-4)
    assert 1e-4 < abs(exact.evaluate(domains / "blue")["loss"] / loss - 1) < 0.2


@needs_x86
def test_a_tuned_model_predicts_in_int8_but_does_not_train_in_it(on_clip, domains):
    with pytest.raises(InputError, match="cannot train in int8"):
        on_clip(method="fedavg", tune="lora", precision="int8")
    run = on_clip(method="fedavg", tune="lora")
    loss = fedcausal_app.load(run, precision="int8").evaluate(domains / "blue")["loss"]
    assert 0 < abs(loss / run.result["tests"]["blue"]["loss"] - 1) < 0.05
