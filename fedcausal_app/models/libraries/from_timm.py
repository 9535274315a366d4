"""`timm:NAME`, `timm:hf-hub:ID` and `timm:local-dir:PATH`."""

import json
from functools import partial
from pathlib import Path
from typing import Any, cast

import timm
from timm.data.config import resolve_model_data_config
from timm.models._hub import download_cached_file, load_model_config_from_path
from torch import nn

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.models.libraries.base import Network, with_patch_mean
from fedcausal_app.models.libraries.hub import from_hub

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class TimmNetwork(Network):
    """An image model from timm."""

    offline_options = "give a folder as timm:local-dir:PATH"

    def __init__(self, name: str, image_tower_only: bool) -> None:
        super().__init__(name, image_tower_only)
        if self.folder or self.repository or timm.is_model_pretrained(self.model):
            return  # without the lists of all names, which are slow to make
        tagged, plain = timm.list_pretrained(), timm.list_models()
        if self.model not in plain:
            hint = "`timm.list_pretrained()` has every name."
            raise unknown("timm model", self.model, tagged if "." in self.model else plain, hint)

    def published_files(self) -> list[Path]:
        if self.repository:
            return [from_hub(self.repository, names) for names in (_WEIGHTS, ["config.json"])]
        published = timm.models.get_pretrained_cfg(self.model)
        if published and published.hf_hub_id:
            name = published.hf_hub_filename
            names = [str(Path(name).with_suffix(".safetensors")), name] if name else _WEIGHTS
            if name == "open_clip_pytorch_model.bin":
                names = ["open_clip_model.safetensors", name]
            return [from_hub(published.hf_hub_id, names)]
        if published and published.url:
            return [Path(download_cached_file(published.url))]
        raise InputError(f"{self.name} has no published weights. Set pretrained=false.")

    def pack(self, folder: Path) -> None:
        super().pack(folder)
        if not (self.folder or self.repository):  # timm itself holds the configuration
            architecture = self.model.partition(".")[0]
            config = timm.models.get_pretrained_cfg(self.model)
            assert config is not None
            values = config.to_dict(remove_source=True, remove_null=True)
            content = {"architecture": architecture, "pretrained_cfg": values}
            (folder / "config.json").write_text(json.dumps(content), encoding="utf-8")

    def build(self, size: int | None, pretrained: bool) -> nn.Module:
        name = self.model
        arguments: dict[str, Any] = self.recipe.arguments | {"num_classes": 0}
        if "mlp_layer" in arguments:
            arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
        if self.folder or self.repository:
            folder = self.files()[0].parent
            name = f"local-dir:{folder}"
            is_fixed = load_model_config_from_path(folder)[0].get("fixed_input_size")
        else:
            is_fixed = getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)
            if pretrained:
                arguments["pretrained_cfg_overlay"] = {"file": str(self.files()[0])}
        if size and (is_fixed or "img_size" in arguments):
            arguments["img_size"] = size
        network: Any = timm.create_model(name, pretrained=pretrained, **arguments)
        if self.recipe.adds_patch_mean:
            network.forward_head = partial(with_patch_mean, first_patch=network.num_prefix_tokens)
        return cast(nn.Module, network)

    def preprocessing(self, network: nn.Module) -> Preprocessing:
        config = resolve_model_data_config(network)
        return Preprocessing(
            config["input_size"][-1],
            min(config["crop_pct"], 1.0),
            config["interpolation"],
            config["mean"],
            config["std"],
            squeeze=config["crop_mode"] == "squash",
        )
