"""Each library's network gives what that library's own loader and preprocessing give."""

import json
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from PIL import Image
from pydantic import TypeAdapter
from safetensors.torch import load_file, save_file
from support import put_in_hub_cache

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.datasets.images.resize import to_pixels
from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.models.libraries import find_network

SMOOTH = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 4, 3), dtype=np.uint8))
PICTURE = SMOOTH.resize((96, 64), Image.Resampling.BICUBIC)
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}


@torch.no_grad()
def features(name):
    backbone = build_backbone(name, pretrained=True).eval()
    return backbone(torch.tensor(to_pixels(PICTURE, backbone.preprocessing))[None] / 255)


def assert_close(ours, theirs):
    assert torch.cosine_similarity(ours, theirs.flatten(1)).item() > 0.999


@pytest.fixture
def publish(empty_hub):
    return put_in_hub_cache


@pytest.mark.parametrize("mode", ["shortest", "squash"])
def test_open_clip_from_a_folder_and_from_the_hub(clip, publish, mode):
    clip = Path(shutil.copytree(clip, "clip"))
    config = json.loads((clip / "open_clip_config.json").read_text())
    config["preprocess_cfg"]["resize_mode"] = mode
    (clip / "open_clip_config.json").write_text(json.dumps(config))
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{clip}")
    publish(clip, "lab/clip")
    for name in (f"open_clip:local-dir:{clip}", "open_clip:hf-hub:lab/clip"):
        assert_close(features(name), model.eval().encode_image(transform(PICTURE)[None]))


@pytest.mark.parametrize("architecture", ["ViT-B-32", "ViT-B-16", "ViT-L-14", "RN50"])
def test_openais_models_get_their_activation_and_normalisation(architecture):
    with torch.device("meta"):
        clip = find_network(f"open_clip:{architecture}/openai")._create(device="meta")
    kinds = {type(layer).__name__ for layer in clip.modules()}
    assert ("QuickGELU" in kinds, "GELU" in kinds) == (True, False)
    assert clip.visual.preprocess_cfg["mean"][0] == pytest.approx(0.48145466)


def test_timm_by_name_from_a_folder_and_from_the_hub(publish):
    model = timm.create_model("test_resnet.r160_in1k").eval()
    timm.models._hub.save_for_hf(model, "saved", safe_serialization=True)
    for repository in ("timm/test_resnet.r160_in1k", "lab/resnet"):
        publish("saved", repository)
    model.reset_classifier(0)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for name in ("test_resnet.r160_in1k", "local-dir:saved", "hf-hub:lab/resnet"):
        assert_close(features(f"timm:{name}"), model(transform(PICTURE)[None]))


def test_dinov2_from_a_folder_and_from_the_hub(publish):
    model = transformers.Dinov2Model(transformers.Dinov2Config(**TINY, patch_size=4)).eval()
    processor = transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=24)
    model.save_pretrained("dino")
    processor.save_pretrained("dino")
    publish("dino", "lab/dino")
    expected = model(**processor(PICTURE, return_tensors="pt")).pooler_output
    for name in ("hf:local-dir:dino", "hf:lab/dino"):
        assert_close(features(name), expected)
    transformers.BitImageProcessor(size={"shortest_edge": 256}).save_pretrained("dino")
    assert build_backbone("hf:local-dir:dino", 16).preprocessing.crop == 224 / 256


def tiny_vit(kind=transformers.ViTConfig):
    return kind(**TINY | {"image_size": 32}, patch_size=8, intermediate_size=16)


SQUARE = {"height": 32, "width": 32}
PROCESSED = {
    "mobilevit swaps red and blue": lambda: (
        transformers.MobileViTConfig(hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7),
        transformers.MobileViTImageProcessor(size={"shortest_edge": 40}, crop_size=SQUARE),
    ),
    "efficientnet normalises twice": lambda: (
        tiny_vit(),
        transformers.EfficientNetImageProcessor(size=SQUARE),
    ),
    "levit enlarges before it crops": lambda: (
        tiny_vit(),
        transformers.LevitImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE),
    ),
    "convnext crops": lambda: (tiny_vit(), transformers.ConvNextImageProcessor(size=32)),
    "convnext at 384 squeezes": lambda: (
        transformers.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4),
        transformers.ConvNextImageProcessor(size=384),
    ),
}


@pytest.mark.parametrize("case", PROCESSED)
def test_the_network_gets_the_pixels_that_its_own_processor_would_give(case):
    config, processor = PROCESSED[case]()
    transformers.AutoModel.from_config(config).save_pretrained("model")
    processor.save_pretrained("model")
    backbone, given = build_backbone("hf:local-dir:model", pretrained=True), []
    backbone.network.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    backbone(torch.tensor(to_pixels(PICTURE, backbone.preprocessing))[None] / 255)
    expected = processor(PICTURE, return_tensors="pt")["pixel_values"]
    assert (given[0] - expected).abs().mean() < 0.03 * expected.std()


def test_a_masked_autoencoder_sees_every_patch():
    model = transformers.ViTMAEModel(tiny_vit(transformers.ViTMAEConfig)).eval()
    processor = transformers.ViTImageProcessor(size=SQUARE)
    model.save_pretrained("mae")
    processor.save_pretrained("mae")
    model.config.mask_ratio = 0.0
    expected = model(**processor(PICTURE, return_tensors="pt")).last_hidden_state[:, 0]
    assert_close(features("hf:local-dir:mae"), expected)
    assert torch.equal(features("hf:local-dir:mae"), features("hf:local-dir:mae"))


@pytest.mark.parametrize(
    ("processor", "why"),
    [
        (transformers.Siglip2ImageProcessor, "Siglip2ImageProcessor does not make one square"),
        (lambda: transformers.DonutImageProcessor(size=SQUARE), "DonutImageProcessor does more"),
    ],
)
def test_a_processor_that_cannot_be_matched_is_refused_by_name(processor, why):
    transformers.ViTModel(tiny_vit()).save_pretrained("model")
    processor().save_pretrained("model")
    with pytest.raises(InputError, match=f"model is not supported: its {why}"):
        features("hf:local-dir:model")


def test_open_clip_points_a_model_of_transformers_to_hf(hf_clip, publish):
    publish(hf_clip, "lab/clip")
    for name, right in (("hf-hub:lab/clip", "lab/clip"), (f"local-dir:{hf_clip}",) * 2):
        with pytest.raises(InputError, match=f"Name it as hf:{right}"):
            features(f"open_clip:{name}")
    assert find_network("hf:lab/clip").build_text(pretrained=True).scale > 1


def test_a_classifiers_missing_pooler_is_not_left_random_and_other_gaps_are_refused():
    config = transformers.ViTConfig(**TINY, patch_size=4, intermediate_size=16)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    model.save_pretrained("vit")
    processor.save_pretrained("vit")
    expected = model.vit(**processor(PICTURE, return_tensors="pt")).last_hidden_state[:, 0]
    assert_close(features("hf:local-dir:vit"), expected)

    weights = {k: v.clone() for k, v in load_file("vit/model.safetensors").items()}
    del weights["vit.embeddings.cls_token"]
    save_file(weights, "vit/model.safetensors")
    with pytest.raises(InputError, match=r"no weights for embeddings\.cls_token"):
        features("hf:local-dir:vit")


def test_a_model_knows_its_encoder_under_another_name(on_clip, clip, publish, domains):
    publish(clip, "lab/clip")
    run = on_clip(method="fed3r", backbone="open_clip:hf-hub:lab/clip")
    folder = Path(shutil.copytree(clip, "copy"))
    (folder / "scores.json").write_text("{}")
    scores = fedcausal_app.load(run, backbone="open_clip:local-dir:copy").evaluate(domains / "blue")
    assert scores["accuracy"] == run.result["tests"]["blue"]["accuracy"]
    config = folder / "open_clip_config.json"
    config.write_text(config.read_text().replace('"quick_gelu": true', '"quick_gelu": false'))
    with pytest.raises(InputError, match="computes other features"):
        fedcausal_app.load(run, backbone="open_clip:local-dir:copy")


def test_a_folder_without_whole_safe_weights_is_refused(clip):
    folder = Path(shutil.copytree(clip, "clip"))
    weights = folder / "open_clip_model.safetensors"
    torch.save(load_file(weights), folder / "open_clip_pytorch_model.bin")
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"Cannot build.*files are whole"):
        features("open_clip:local-dir:clip")
    weights.unlink()
    with pytest.raises(InputError, match=r"no \.safetensors file"):
        features("open_clip:local-dir:clip")


def test_a_models_own_code_is_never_run():
    transformers.Dinov2Model(transformers.Dinov2Config(**TINY)).save_pretrained("custom")
    Path("custom/own.py").write_text("open('ran', 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModel": "own.B"}}
    Path("custom/config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="custom code"):
        features("hf:local-dir:custom")
    assert not Path("ran").exists()


def test_a_plan_that_has_travelled_names_the_same_feature_cache(clip):
    own = build_backbone(f"open_clip:local-dir:{clip}").preprocessing
    adapter = TypeAdapter(type(own))
    assert repr(adapter.validate_json(adapter.dump_json(own))) == repr(own)
