"""`hf:ID` and `hf:local-dir:PATH`: an image encoder in the format of Hugging Face transformers."""

import inspect
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from fedcausal_app.errors import InputError
from fedcausal_app.models.libraries.base import Network, from_hub
from fedcausal_app.preprocessing import Preprocessing

_FILES = (["model.safetensors", "pytorch_model.bin"], ["config.json"], ["preprocessor_config.json"])


class TransformersNetwork(Network):
    offline_options = "give a folder as hf:local-dir:PATH"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        if not find_spec("transformers"):
            raise InputError(f"{name} needs another package. Run: pip install 'transformers>=5'")

    def published_files(self) -> list[Path]:
        return [from_hub(self.model, names) for names in _FILES]

    def build(self, size: int | None, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
        import transformers

        transformers.logging.set_verbosity_error()  # it reports the classifier that we leave out
        transformers.logging.disable_progress_bar()
        folder = self.files()[0].parent
        own_code_only: dict[str, Any] = {"trust_remote_code": False}
        if pretrained:
            model, report = transformers.AutoModel.from_pretrained(
                folder, dtype="float32", output_loading_info=True, **own_code_only
            )
            missing = [key for key in report["missing_keys"] if not key.startswith("pooler.dense")]
            if missing:
                raise InputError(f"{self.name} has no weights for {missing[0]}. Restore its files.")
        else:
            config = transformers.AutoConfig.from_pretrained(folder, **own_code_only)
            model = transformers.AutoModel.from_config(config, dtype="float32", **own_code_only)
        processor = transformers.AutoImageProcessor.from_pretrained(folder, **own_code_only)
        encoder = _Pooled(getattr(model, "vision_model", model))
        return encoder, _preprocessing(processor.to_dict(), size)


class _Pooled(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        # ViT's dense pooler is absent from most checkpoints, and would be left random.
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None
        self.model = model
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.arguments = {"interpolate_pos_encoding": True} if resizes else {}

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.arguments)
        pooled: Tensor | None = getattr(output, "pooler_output", None)
        if pooled is not None:
            return pooled
        states: Tensor = output.last_hidden_state
        return states[:, 0] if states.ndim == 3 else states.mean(dim=(2, 3))


def _preprocessing(config: dict[str, Any], size: int | None) -> Preprocessing:
    def side(sizes: dict[str, int]) -> int:
        return sizes.get("shortest_edge") or sizes["height"]

    resized = side(config["size"])
    kept = side(config["crop_size"]) if config.get("do_center_crop") else resized
    plain = (0, 0, 0), (1, 1, 1)
    normalised = config.get("do_normalize", True)
    mean, std = (config["image_mean"], config["image_std"]) if normalised else plain
    return Preprocessing(
        size or kept,
        config.get("crop_pct") or min(kept / resized, 1.0),
        Image.Resampling(config["resample"]).name.lower(),
        mean,
        std,
        squeeze=not config["size"].get("shortest_edge"),
    )
