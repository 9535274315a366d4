"""Backbones by name. Each maps pixels in [0, 1] to one feature vector an image."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedcausal_app.errors import InputError, one_line, unknown
from fedcausal_app.models import BACKBONES, small
from fedcausal_app.preprocessing import Preprocessing

_SMALL = {"mlp": small.mlp, "cnn": small.cnn, "alexnet": small.alexnet}
_SMALL_SIZE = 32


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, width: int, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network = network
        self.width = width
        self.set_preprocessing(preprocessing)

    def set_preprocessing(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.network((images - self.mean) / self.std)
        return features.flatten(1)


def build_backbone(name: str, size: int | None = None, pretrained: bool = False) -> Backbone:
    """The backbone `name` for images of `size` pixels, or of its own size."""
    library, _, model = name.partition(":")
    if name in _SMALL:
        size = size or _SMALL_SIZE
        return Backbone(*_SMALL[name](size), Preprocessing(size))
    if library not in _LIBRARIES or not model:
        import timm

        known = [*_SMALL, *(f"timm:{known}" for known in timm.list_models())]
        raise unknown("backbone", name, known, f"Choose from: {', '.join(BACKBONES)}.")
    network, preprocessing = _LIBRARIES[library](model, size, pretrained)
    return Backbone(network, _measure_width(name, network, preprocessing.size), preprocessing)


def _measure_width(name: str, network: nn.Module, size: int) -> int:
    try:
        with torch.no_grad():
            return int(network.eval()(torch.zeros(1, 3, size, size)).numel())
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"{name} cannot take images of {size} px ({one_line(error)}). Change 'image-size'."
        ) from error


@contextmanager
def _fetching_weights(name: str, pretrained: bool, cache: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # hubs, proxies and damaged files raise unrelated types
        if not pretrained:
            raise
        raise InputError(
            f"Cannot get the pretrained weights of {name} ({one_line(error)}). Connect to the "
            f"network, copy them into ${cache}, or set pretrained=false to train from scratch."
        ) from error


def _timm(name: str, size: int | None, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
    import timm
    from timm.data.config import resolve_model_data_config

    tagged = timm.list_pretrained()
    if name not in tagged and name not in timm.list_models():
        hint = "`timm.list_pretrained()` has every name."
        raise unknown("timm model", name, tagged if "." in name else timm.list_models(), hint)
    published = timm.models.get_pretrained_cfg(name)
    is_fixed = published is not None and published.fixed_input_size
    fixed: dict[str, Any] = {"img_size": size} if size and is_fixed else {}
    with _fetching_weights(f"timm:{name}", pretrained, "HF_HOME"):
        network = timm.create_model(name, pretrained=pretrained, num_classes=0, **fixed)
    config = resolve_model_data_config(network)
    return network, Preprocessing(
        size or config["input_size"][-1],
        min(config["crop_pct"], 1.0),
        config["interpolation"],
        config["mean"],
        config["std"],
    )


def _torchvision(name: str, size: int | None, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
    from torchvision import models

    if name not in (names := models.list_models(models)):
        raise unknown("torchvision model", name, names, "`torchvision.models` has every name.")
    weights = models.get_model_weights(name)["DEFAULT"]
    arguments = {}
    if name in ("googlenet", "inception_v3"):  # with weights they rescale their input; be alike
        arguments = {"transform_input": True, "init_weights": False}
    with _fetching_weights(f"torchvision:{name}", pretrained, "TORCH_HOME"):
        network = models.get_model(name, weights=weights if pretrained else None, **arguments)
    _remove_classifiers(network)
    transform = weights.transforms()
    return network, Preprocessing(
        size or transform.crop_size[0],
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


_LIBRARIES: dict[str, Callable[[str, int | None, bool], tuple[nn.Module, Preprocessing]]] = {
    "timm": _timm,
    "torchvision": _torchvision,
}
