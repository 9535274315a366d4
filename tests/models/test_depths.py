"""Features from several depths."""

import numpy as np
import pytest
import torch
import transformers

from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.models.tuning import TunedBackbone


def unit_rms(features):
    return features / np.sqrt(np.mean(features**2, axis=1, keepdims=True))


def deviation(positions):
    """Of an array as (image, position, channel)."""
    centred = positions - positions.mean(axis=2, keepdims=True)
    normed = centred / np.sqrt(centred.var(axis=2, keepdims=True) + 1e-5)
    return unit_rms(np.sqrt(normed.var(axis=1) + 1e-6))


@torch.no_grad()
def assert_reads(backbone, inner):
    """`inner` gives the two blocks' outputs for normalised images, in its library's own way."""
    images = torch.rand(3, 3, *[backbone.preprocessing.size] * 2)
    output = backbone.eval()(images).numpy()
    outputs = inner(backbone.network, (images - backbone.mean) / backbone.std)
    expected = [unit_rms(output), *(deviation(one.numpy()) for one in outputs)]
    backbone.read_depths()
    assert backbone.widths == tuple(one.shape[1] for one in expected)
    np.testing.assert_allclose(backbone(images), np.hstack(expected), atol=1e-4)


def test_a_transformer_of_transformers_is_read_after_half_and_two_thirds_of_its_blocks(tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 12, "num_attention_heads": 2}
    config = transformers.Dinov2Config(**shape, image_size=28, initializer_range=0.2)
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=28).save_pretrained(tmp_path)

    def inner(network, images):
        states = network.model(images, output_hidden_states=True).hidden_states
        return states[6], states[8]

    assert_reads(build_backbone(f"hf:local-dir:{tmp_path}", pretrained=True), inner)


def test_a_convolutional_network_is_read_over_its_maps():
    def inner(network, images):
        half = network.forward_intermediates(images, indices=[2], intermediates_only=True)[0]
        return [one.flatten(2).transpose(1, 2) for one in (half, network.layer3[0](half))]

    assert_reads(build_backbone("timm:resnet18", 64), inner)


def test_maps_with_their_channels_last_are_read_alike():
    def inner(network, images):
        stages = network.forward_intermediates(images, indices=[1, 2], intermediates_only=True)
        return [one.flatten(2).transpose(1, 2) for one in stages]

    assert_reads(build_backbone("timm:swin_tiny_patch4_window7_224", 64), inner)


def test_open_clip_is_read_over_its_tokens(clip):
    def inner(network, images):  # it has one block
        found = network.visual.forward_intermediates(
            images, output_fmt="NLC", output_extra_tokens=True
        )
        parts = found["image_intermediates_prefix"][0], found["image_intermediates"][0]
        return [torch.cat(parts, dim=1)]

    assert_reads(build_backbone(f"open_clip:local-dir:{clip}", pretrained=True), inner)


def test_a_network_without_blocks_keeps_its_own_output():
    backbone, images = build_backbone("mlp", 8), torch.rand(2, 3, 8, 8)
    before = backbone(images)
    backbone.read_depths()
    assert torch.equal(backbone(images), before)


@pytest.mark.parametrize("size", [8, 32])
def test_lora_gets_finite_gradients_even_from_a_map_of_one_position(size):
    pretrained = build_backbone("timm:resnet18", size)
    pretrained.read_depths()
    tuned = TunedBackbone(pretrained, "lora", 2, 2)
    (tuned(torch.rand(2, 3, size, size)) @ torch.randn(512 + 128 + 256)).sum().backward()
    assert all(one.grad.isfinite().all() for one in tuned.parameters() if one.requires_grad)


def test_blocks_without_a_row_for_each_image_are_left_out():
    backbone = build_backbone("timm:tnt_s_patch16_224", 32)
    backbone.read_depths()
    assert backbone(torch.rand(3, 3, 32, 32)).shape == (3, backbone.width)
