"""Each encoder of a field, small and with random weights, against its authors' usage."""

import json
import shutil
from pathlib import Path

import httpx
import open_clip
import pytest
import timm
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import save_file
from support import put_in_hub_cache
from tiny_clip import CONFIG

from fedcausal_app import InputError
from fedcausal_app.common.field_encoders import FIELD_ENCODERS, SHORT_NAMES
from fedcausal_app.deployment.encoder_pack import pack_encoder
from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.models.libraries import find_network
from fedcausal_app.settings.layers import absolute_backbone

pytestmark = pytest.mark.usefixtures("empty_hub")
IMAGES = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
SMALL = {"embed_dim": 48, "depth": 2, "num_heads": 2}
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}


def normalised(mean, std, images=IMAGES):
    return (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def publish(name, folder="files"):
    put_in_hub_cache(folder, FIELD_ENCODERS[SHORT_NAMES[name]].model.removeprefix("hf-hub:"))


@torch.no_grad()
def check(name, expected, images=IMAGES, can_be_packed=True):
    """The short name gives these features, and so does its packed copy without the hub's cache."""
    backbone = absolute_backbone(name)
    torch.testing.assert_close(build_backbone(backbone, None, True).eval()(images), expected)
    if can_be_packed:
        packed = pack_encoder(backbone, Path("packed"))
        shutil.rmtree("hub")
        torch.testing.assert_close(build_backbone(packed, None, True).eval()(images), expected)


@pytest.mark.parametrize(
    ("name", "architecture", "stored", "given", "colours"),
    [
        ("dinobloom", "vit_small_patch14_dinov2", {}, {"img_size": 224}, IMAGENET),
        (
            "h-optimus-0",
            "vit_giant_patch14_reg4_dinov2",
            {"img_size": 224},
            {"init_values": 1e-5, "dynamic_img_size": False},
            OPTIMUS,
        ),
        ("uni", "vit_large_patch16_224", {}, {"init_values": 1e-5}, IMAGENET),
        (
            "virchow",
            "vit_huge_patch14_224",
            {"init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": ""},
            SWIGLU,
            IMAGENET,
        ),
        ("radiodino", "vit_small_patch16_224", {}, {}, IMAGENET),
    ],
)
def test_timms(name, architecture, stored, given, colours):
    model = timm.create_model(architecture, num_classes=0, **SMALL, **stored, **given).eval()
    for parameter in model.parameters():  # or a layer scale of 1e-5 would hide its block
        torch.nn.init.normal_(parameter, std=0.1)
    model.pretrained_cfg |= {"mean": IMAGENET[0], "std": IMAGENET[1]}
    if "img_size" in stored:
        model.pretrained_cfg["input_size"] = (3, 224, 224)
    config = {"architecture": architecture, "model_args": SMALL | stored}
    Path("files").mkdir()
    Path("files/config.json").write_text(
        json.dumps(config | {"pretrained_cfg": model.pretrained_cfg})
    )
    save_file(model.state_dict(), "files/model.safetensors")
    publish(name)
    output = model(normalised(*colours))
    if name == "virchow":
        output = torch.cat([output[:, 0], output[:, 1:].mean(1)], dim=-1)
    check(name, output)


def small_dinov2(**options):
    config = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.Dinov2Model(transformers.Dinov2Config(**config, **options)).eval()


def test_midnight_in_shards():
    model = small_dinov2(use_swiglu_ffn=True)
    model.save_pretrained("files", max_shard_size="100KB")
    assert len([*Path("files").glob("*.safetensors")]) > 2
    publish("midnight")
    tokens = model(normalised([0.5] * 3, [0.5] * 3)).last_hidden_state
    check("midnight", torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=-1))


def test_rad_dino():
    model, grey = small_dinov2(), {"image_mean": [0.5307] * 3, "image_std": [0.2583] * 3}
    model.save_pretrained("files")
    transformers.BitImageProcessor(**grey).save_pretrained("files")
    publish("rad-dino")
    check("rad-dino", model(normalised(*grey.values())).pooler_output)


def test_a_model_whose_processor_transformers_5_saved(hf_clip):
    shutil.copytree(hf_clip, "files")
    old = Path("files/preprocessor_config.json")
    content = {"image_processor": json.loads(old.read_text())}
    old.with_name("processor_config.json").write_text(json.dumps(content))
    old.unlink()
    put_in_hub_cache("files", "org/new")
    names = "hf:org/new", f"hf:local-dir:{hf_clip}"
    assert len({build_backbone(name, None, True).preprocessing for name in names}) == 1


@pytest.mark.parametrize("name", ["bioclip-2", "biomedclip"])
def test_open_clips(name):
    config = json.loads(json.dumps(CONFIG))
    Path("files").mkdir()
    if name == "biomedclip":
        size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        transformers.BertConfig(vocab_size=99, **size).save_pretrained("bert")
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "photo", "of", "cell"]
        for folder in ("files", "bert"):
            transformers.BertTokenizer({w: n for n, w in enumerate(words)}).save_pretrained(folder)
        put_in_hub_cache("bert", "org/bert")
        text = {"hf_model_name": "org/bert", "hf_tokenizer_name": "org/bert", "context_length": 16}
        config["model_cfg"]["text_cfg"] = text | {"hf_pooler_type": "cls_last_hidden_state_pooler"}
    Path("files/open_clip_config.json").write_text(json.dumps(config))
    model = open_clip.create_model("local-dir:files", load_weights=False, pretrained_text=False)
    save_file(model.eval().state_dict(), "files/open_clip_model.safetensors")
    publish(name)
    tower = find_network(SHORT_NAMES[name]).build_text(True)
    tokens = open_clip.get_tokenizer("local-dir:files")(["a photo of a cell"])
    tower.network.eval()
    ours = tower.encode(tower.tokenize(["a photo of a cell"]))
    torch.testing.assert_close(ours, model.encode_text(tokens))
    images = IMAGES[:, :, :16, :16]
    check(name, model.encode_image(normalised([0.3] * 3, [0.4] * 3, images)), images)


def test_remoteclip(monkeypatch):
    small = json.loads(json.dumps(CONFIG["model_cfg"] | {"quick_gelu": False}))
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-32", small)
    model = open_clip.create_model("ViT-B-32").eval()
    Path("files").mkdir()
    torch.save(model.state_dict(), "files/RemoteCLIP-ViT-B-32.pt")
    put_in_hub_cache("files", "chendelong/RemoteCLIP")
    images, colours = IMAGES[:, :, :16, :16], model.visual.preprocess_cfg
    expected = model.encode_image(normalised(colours["mean"], colours["std"], images))
    check("remoteclip", expected, images, can_be_packed=False)


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    def refuse(*_, **__):
        request = httpx.Request("GET", "http://127.0.0.1")
        raise GatedRepoError("401", response=httpx.Response(401, request=request))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(InputError, match=r"huggingface\.co/MahmoodLab/UNI.*hf auth login"):
        build_backbone("timm:uni", None, True)


def test_the_list_has_each_with_its_licence(succeed):
    text = " ".join(succeed("list", "backbones").split())
    assert all(f" {name} " in text for name in SHORT_NAMES)
    assert "CC BY-NC-ND" in text
