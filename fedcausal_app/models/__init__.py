"""Networks, in plain PyTorch. This file imports none, so that listing them is quick."""

import re

from fedcausal_app.common.names import FEATURE_FILES
from fedcausal_app.stored.files import read_json, user_path

SIGLIP = "hf:google/siglip-base-patch16-224"
DINOV2_SMALL, DINOV2_BASE = "hf:facebook/dinov2-small", "hf:facebook/dinov2-base"
SMALL_SIZE = 154  # of the images, where the default is DINOv2-small. At 224 they cost twice as much
RESNET = "timm:resnet18.a1_in1k"
PACKED = "packed.json"  # in a folder from `deploy pack`
BACKBONES = {
    "mlp": "One hidden layer, from scratch.",
    "cnn": "Three convolutions, from scratch.",
    "alexnet": "AlexNet for 32 px images, from scratch.",
    "wrn-40-2": "WideResNet-40-2 for 32 px images, from scratch.",
    "torchvision:NAME": "A pretrained torchvision classifier, such as torchvision:resnet18.",
    "timm:NAME": "A pretrained timm model, such as timm:resnet18.a1_in1k.",
    "open_clip:NAME/PRETRAINED": "A CLIP model, such as open_clip:ViT-B-32/openai.",
    "hf:ID": "A model of transformers, such as hf:facebook/dinov2-small.",
    FEATURE_FILES: "None: each case is an HDF5 file of features, as TRIDENT writes them.",
    "LIBRARY:local-dir:PATH": "A model in a folder, for open_clip, timm or hf.",
}


def is_published(backbone: str) -> bool:
    """Whether the backbone comes from a library, and so can have pretrained weights."""
    return ":" in backbone


def reads_feature_files(backbone: str) -> bool:
    """Whether there is no encoder, since the cases' files hold features."""
    return bool(re.fullmatch(rf"{FEATURE_FILES}(/[\w.-]+/\d{{1,4}})?", backbone))


def names_of(backbone: str) -> list[str]:
    """Its name, and that which it had before it was packed, so that presets still know it."""
    note = user_path(backbone.partition(":local-dir:")[2]) / PACKED
    is_packed = ":local-dir:" in backbone and note.is_file()
    return [backbone, str(read_json(note).get("name"))] if is_packed else [backbone]


def has_text(backbone: str) -> bool:
    """Whether the backbone has a text tower. Its library is asked, which imports torch."""
    if not is_published(backbone):
        return False
    from fedcausal_app.models.libraries import find_network

    return find_network(backbone).has_text
