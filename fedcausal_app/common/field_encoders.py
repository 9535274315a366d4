"""Encoders that were pretrained on one field's images, each as its authors load it.

Their real weights have never run here: the tests build each architecture with random ones.
"""

from dataclasses import dataclass, field
from typing import Any

from fedcausal_app.common.preprocessing import Preprocessing

_IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class FieldEncoder:
    """How to load one. Stored models rely on all of this but the `subject` and the `licence`."""

    subject: str
    model: str  # as its library takes it, after `hf:`, `timm:` or `open_clip:`
    licence: str
    arguments: dict[str, Any] = field(default_factory=dict)  # that its configuration lacks
    preprocessing: Preprocessing | None = None  # where its files do not give it
    adds_patch_mean: bool = False  # to the class token, which doubles the features

    def summary(self) -> str:
        """A line for `fedcausal list`."""
        source = self.arguments.get("hf_hub", self.model).removeprefix("hf-hub:")
        return f"{self.subject}: {source} ({self.licence}). Its real weights are untested."


FIELD_ENCODERS = {
    "timm:dinobloom": FieldEncoder(
        "Blood cells",
        "hf-hub:1aurent/vit_small_patch14_224.dinobloom",
        "Apache-2.0",
        {"img_size": 224},
        Preprocessing(224, interpolation="bicubic", **_IMAGENET),
    ),
    "hf:midnight": FieldEncoder(
        "Pathology",
        "kaiko-ai/midnight",
        "MIT",
        preprocessing=Preprocessing(224, 1, "bilinear", (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
        adds_patch_mean=True,
    ),
    "timm:h-optimus-0": FieldEncoder(
        "Pathology",
        "hf-hub:bioptimus/H-optimus-0",
        "Apache-2.0, gated",
        {"init_values": 1e-5},
        Preprocessing(
            224, 1, "bilinear", (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
        ),
    ),
    "timm:uni": FieldEncoder(
        "Pathology",
        "hf-hub:MahmoodLab/UNI",
        "CC BY-NC-ND 4.0, gated",
        {"init_values": 1e-5, "dynamic_img_size": True},
    ),
    "timm:virchow": FieldEncoder(
        "Pathology",
        "hf-hub:paige-ai/Virchow",
        "Apache-2.0, gated",
        {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"},
        adds_patch_mean=True,
    ),
    "hf:rad-dino": FieldEncoder("Chest X-rays", "microsoft/rad-dino", "MIT, for research only"),
    "timm:radiodino": FieldEncoder("Radiology", "hf-hub:Snarcy/RadioDino-s16", "CC BY 4.0"),
    "open_clip:biomedclip": FieldEncoder(
        "Biomedicine, with text",
        "hf-hub:microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224",
        "MIT",
    ),
    "open_clip:bioclip-2": FieldEncoder(
        "Wildlife and plants, with text", "hf-hub:imageomics/bioclip-2", "MIT"
    ),
    "open_clip:remoteclip": FieldEncoder(
        "Remote sensing, with text",
        "ViT-B-32/openai",  # whose architecture and normalisation it has
        "Apache-2.0",
        {"hf_hub": "chendelong/RemoteCLIP/RemoteCLIP-ViT-B-32.pt", "quick_gelu": False},
    ),
}
SHORT_NAMES = {name.partition(":")[2]: name for name in FIELD_ENCODERS}
