"""Frozen encoders and their cache, through whole runs."""

import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import QUICK, TappedGrid, final_hash, run_on_grid

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.clients.encoding import SiteEncoder
from fedcausal_app.common.hardware import using_threads
from fedcausal_app.datasets import SiteData, Split
from fedcausal_app.models.frozen import describe_encoder
from fedcausal_app.models.libraries.from_open_clip import OpenClipNetwork
from fedcausal_app.models.views import Views

pytestmark = pytest.mark.usefixtures("cold_cache")
IMAGES = 180


@pytest.fixture
def encoded(monkeypatch):
    """Returns how many images have gone through an encoder since it was last called."""
    counts, original = [], SiteEncoder._run

    def counting(self, pixels, *rest):
        counts.append(len(pixels))
        return original(self, pixels, *rest)

    def since_last_call():
        count = sum(counts)
        counts.clear()
        return count

    monkeypatch.setattr(SiteEncoder, "_run", counting)
    return since_last_call


def test_methods_seeds_and_targets_share_one_encoding_and_never_load_the_encoder_again(
    on_clip, encoded, monkeypatch
):
    cold = on_clip(method="fedclip")
    assert encoded() == IMAGES
    monkeypatch.delattr(OpenClipNetwork, "build")
    monkeypatch.setattr(OpenClipNetwork, "__abstractmethods__", frozenset())
    assert final_hash(on_clip(method="fedclip")) == final_hash(cold)
    on_clip(method="caufed-clip", seed=1, clients=5)
    on_clip(method="fed3r", target="grey")
    assert encoded() == 0


def test_zero_shot_encodes_no_training_image(on_clip, encoded):
    on_clip(method="zero-shot")
    assert encoded() == IMAGES - 96
    on_clip(method="fed3r")
    assert encoded() == 96


def test_only_a_changed_image_is_encoded_again(on_clip, domains, encoded, cold_cache):
    data = Path(shutil.copytree(domains, "data"))
    before = on_clip(method="fed3r", data=data)
    encoded()
    for path in sorted(data.glob("grey/one/*"))[:10]:
        Image.open(path).rotate(90).save(path)
    after = on_clip(method="fed3r", data=data)
    assert encoded() == 10
    shutil.rmtree(cold_cache)
    assert final_hash(before) != final_hash(after) == final_hash(on_clip(method="fed3r", data=data))


def nudge_weights(folder):
    weights = load_file(folder / "open_clip_model.safetensors")
    weights["visual.proj"] = weights["visual.proj"] + 0.01
    save_file(weights, folder / "changed")
    (folder / "changed").replace(folder / "open_clip_model.safetensors")


def change_normalisation(folder):
    config = folder / "open_clip_config.json"
    config.write_text(config.read_text().replace("0.4", "0.5"))


@pytest.mark.parametrize("change", [nudge_weights, change_normalisation])
def test_a_changed_encoder_is_neither_served_from_the_cache_nor_used_to_predict(
    on_clip, clip, encoded, change
):
    folder = Path(shutil.copytree(clip, "clip"))
    before = on_clip(method="fed3r", backbone="open_clip:local-dir:clip")
    encoded()
    change(folder)
    after = on_clip(method="fed3r", backbone="open_clip:local-dir:clip")
    assert encoded() == IMAGES
    assert final_hash(before) != final_hash(after)
    if change is nudge_weights:
        with pytest.raises(InputError, match="not those that the run began with"):
            fedcausal_app.load(before)
    else:  # a model keeps its own preprocessing
        assert fedcausal_app.load(before).preprocessing.std == (0.4, 0.4, 0.4)


def test_a_new_version_of_the_library_encodes_anew(on_clip, encoded, monkeypatch):
    on_clip(method="fed3r")
    newer = {"open_clip_torch": "99"}
    monkeypatch.setattr(
        "fedcausal_app.models.libraries.version", lambda p: newer.get(p) or version(p)
    )
    on_clip(method="fed3r")
    assert encoded() == 2 * IMAGES


@pytest.mark.parametrize("setting", [{"image_size": 24}, {"precision": "bf16"}])
def test_other_preprocessing_or_precision_is_encoded_anew(on_clip, encoded, setting):
    on_clip(method="fed3r")
    on_clip(method="fed3r", **setting)
    assert encoded() == 2 * IMAGES


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: b"",
        lambda raw: raw[: len(raw) // 2],
        lambda raw: raw[:-9] + bytes([raw[-9] ^ 1]) + raw[-8:],
        lambda raw: raw[:300] + bytes([raw[300] ^ 1]) + raw[301:],
    ],
    ids=["emptied", "cut", "late bit", "early bit"],
)
def test_a_damaged_cache_is_rebuilt(on_clip, cold_cache, encoded, damage):
    clean = on_clip(method="fed3r")
    for path in cold_cache.glob("features/*/*.safetensors"):
        path.write_bytes(damage(path.read_bytes()))
    for path in cold_cache.glob("encoders/*.json"):
        path.write_text(path.read_text().replace("0.4", "0.9"))
    encoded()
    rebuilt = on_clip(method="fed3r")
    assert encoded() > 0
    assert (final_hash(rebuilt), rebuilt.result["tests"]) == (
        final_hash(clean),
        clean.result["tests"],
    )
    on_clip(method="fed3r")
    assert encoded() == 0


@pytest.mark.parametrize("name", ["timm:resnet10t", "timm:vit_tiny_patch16_224"])
def test_features_do_not_depend_on_which_images_were_encoded_together(name, cold_cache):
    pixels = np.random.default_rng(0).integers(0, 256, (70, 3, 32, 32), dtype=np.uint8)
    encoder = describe_encoder(name, 32, pretrained=False)

    def features(rows):
        shutil.rmtree(cold_cache, ignore_errors=True)
        data = SiteData(("a",), {"test": Split(pixels, rows, 0 * rows)})
        site = SiteEncoder(encoder, Views(predict=1, texture=0.5), torch.device("cpu"), "fp32")
        with using_threads(1):
            return site.encode("a", data).splits["test"].inputs(slice(None))

    some = np.array([69, 3, 40])
    assert np.array_equal(features(np.arange(70))[some], features(some))


def test_a_few_images_get_a_small_batch_whose_features_a_larger_set_does_not_take(
    cold_cache, monkeypatch
):
    pixels = np.random.default_rng(0).integers(0, 256, (256, 3, 32, 32), dtype=np.uint8)
    encoder = describe_encoder("timm:resnet10t", 32, pretrained=False)
    site, passes = SiteEncoder(encoder, Views(), torch.device("cpu"), "fp32"), []

    def counting(batch, *rest):
        passes.append((len(batch), rest[-1]))
        return SiteEncoder._run(site, batch, *rest)

    monkeypatch.setattr(site, "_run", counting)
    for rows in (np.arange(3), np.arange(256), np.arange(4)):
        site.encode("a", SiteData(("a",), {"test": Split(pixels, rows, 0 * rows)}))
    assert passes == [(3, 32), (256, 256), (1, 32)]


def test_encoding_reports_its_progress(clip, domains, cold_cache):
    settings = QUICK | {"data": domains, "backbone": f"open_clip:local-dir:{clip}", "rounds": 1}
    _, events = run_on_grid(TappedGrid(), **settings)
    jobs = [event for event in events if event["event"] == "job" and "Encoding" in event["text"]]
    assert jobs[-1]["done"] == jobs[-1]["total"] > 0


def test_a_frozen_backbone_without_trained_weights_gets_a_warning(on_clip):
    assert on_clip(method="fed3r").result["warnings"] == []
    result = on_clip(method="fed3r", pretrained=False).result
    assert "random weights" in result["warnings"][0]
    assert "zero_shot" not in result
    assert "random weights" in on_clip(method="fed3r", backbone="mlp").result["warnings"][0]
