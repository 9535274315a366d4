"""`torchvision:NAME`, with that model's default weights."""

from pathlib import Path

import torch
from torch import nn
from torchvision import models

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.errors import unknown
from fedcausal_app.models.libraries.base import Network


class TorchvisionNetwork(Network):
    """A torchvision classifier, with its last layer removed."""

    offline_options = "copy them into $TORCH_HOME"

    def __init__(self, name: str, image_tower_only: bool) -> None:
        super().__init__(name, image_tower_only)
        if self.model not in (names := models.list_models(models)):
            hint = "`torchvision.models` has every name."
            raise unknown("torchvision model", self.model, names, hint)
        self.weights = models.get_model_weights(self.model)["DEFAULT"]

    def published_files(self) -> list[Path]:
        path = Path(torch.hub.get_dir(), "checkpoints", Path(self.weights.url).name)
        if not path.exists():
            self.weights.get_state_dict(check_hash=True)
        return [path]

    def build(self, size: int | None, pretrained: bool) -> nn.Module:
        arguments = {}
        if self.model in ("googlenet", "inception_v3"):  # they rescale with weights, so always do
            arguments = {"transform_input": True, "init_weights": False}
        weights = self.weights if pretrained else None
        network: nn.Module = models.get_model(self.model, weights=weights, **arguments)
        _remove_classifiers(network)
        return network

    def preprocessing(self, network: nn.Module) -> Preprocessing:
        transform = self.weights.transforms()
        return Preprocessing(
            transform.crop_size[0],
            min(transform.crop_size[0] / transform.resize_size[0], 1.0),
            transform.interpolation.value,
            transform.mean,
            transform.std,
        )


def _remove_classifiers(network: nn.Module) -> None:
    for name, _ in list(network.named_children()):
        if name.lower().startswith("aux"):
            setattr(network, name, None)
    if hasattr(network, "aux_logits"):
        vars(network)["aux_logits"] = False
    layers = [n for n, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    network.set_submodule(layers[-1], nn.Identity())
