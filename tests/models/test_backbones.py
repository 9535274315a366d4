import pytest
import torch

from fedcausal_app import InputError
from fedcausal_app.models.backbones import build_backbone


@pytest.mark.parametrize(
    ("name", "size", "width"),
    [
        ("mlp", 4, 256),
        ("cnn", 4, 128),
        ("cnn", 28, 128),
        ("cnn", 100, 128),
        ("alexnet", 36, 1024),
        ("alexnet", None, 1024),
        ("wrn-40-2", None, 128),
        ("torchvision:resnet18", 32, 512),
        ("torchvision:squeezenet1_1", 64, 512),
        ("torchvision:mobilenet_v3_small", 32, 1024),
        ("torchvision:googlenet", 64, 1024),
        ("timm:resnet18.a1_in1k", 32, 512),
        ("timm:vit_tiny_patch16_224", 32, 192),
    ],
)
def test_backbones_give_one_feature_vector_an_image(name, size, width):
    backbone = build_backbone(name, size).train()
    side = backbone.preprocessing.size
    assert backbone.width == width
    assert backbone(torch.rand(2, 3, side, side)).shape == (2, width)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("timm:resnet18.a1_in1k", (224, 0.95, "bicubic", (0.485, 0.456, 0.406))),
        ("timm:vit_tiny_patch16_224", (224, 0.9, "bicubic", (0.5, 0.5, 0.5))),
        ("torchvision:resnet18", (224, 0.875, "bilinear", (0.485, 0.456, 0.406))),
    ],
)
def test_preprocessing_is_the_backbones_own(name, expected):
    backbone = build_backbone(name)
    found = backbone.preprocessing
    assert (found.size, found.crop, found.interpolation, found.mean) == expected
    backbone.network = torch.nn.Identity()
    one_deviation_up = (torch.tensor(found.mean) + torch.tensor(found.std)).view(1, 3, 1, 1)
    assert torch.allclose(backbone(one_deviation_up), torch.ones(1, 3))


def test_weights_that_cannot_be_had_are_never_replaced_by_random_ones():
    with pytest.raises(
        InputError,
        match=r"Cannot get the pretrained weights.*hf download timm/resnet10t.*local-dir",
    ):
        build_backbone("timm:resnet10t.c3_in1k", pretrained=True)


def test_the_wide_resnet_has_the_published_size():
    with_cifar_10_head = sum(p.numel() for p in build_backbone("wrn-40-2").parameters()) + 1290
    assert with_cifar_10_head == 2_243_546


def test_a_size_that_the_backbone_cannot_take():
    with pytest.raises(InputError, match=r"cannot take images of 8 px.*'image-size'"):
        build_backbone("torchvision:squeezenet1_0", 8)
