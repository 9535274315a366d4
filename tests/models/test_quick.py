import pytest
import torch

from fedcausal_app.common.hardware import autocast
from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.models.quick import quicken

CPU = torch.device("cpu")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03)])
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
