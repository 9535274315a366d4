"""A frozen encoder: what the server and the sites agree on, and its stand-in while heads train."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any, Self

from torch import Tensor, nn

from fedcausal_app.arrays import sha256
from fedcausal_app.errors import InputError
from fedcausal_app.models import is_published
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.classifier import to_arrays
from fedcausal_app.models.libraries import find_network
from fedcausal_app.models.seeding import seeded
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.storage import cache_folder, read_json, write_json


@dataclass(frozen=True)
class Encoder:
    """Pins a frozen encoder by name and hash. Its weights are never sent or saved with a run."""

    name: str
    pretrained: bool
    sha256: str
    width: int
    preprocessing: Preprocessing

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        values = values | {"preprocessing": Preprocessing(**values["preprocessing"])}
        return cls(**values)

    def load(self) -> Backbone:
        backbone = _build(self.name, self.preprocessing.size, self.pretrained)
        if _identify(self.name, self.pretrained, backbone) != self.sha256:
            raise InputError(
                f"The files of {self.name} are not those that the run began with "
                f"(sha256 {self.sha256[:12]}). Restore them, or train again."
            )
        backbone.set_preprocessing(self.preprocessing)
        return backbone.eval().requires_grad_(False)


class CachedBackbone(Backbone):
    """Takes the frozen encoder's features in place of images, as (image, view, feature)."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(nn.Identity(), encoder.width, encoder.preprocessing)

    def forward(self, images: Tensor) -> Tensor:
        return images[:, 0]

    def view(self, images: Tensor, number: int, texture: float) -> Tensor:
        return images[:, number]


def describe_encoder(name: str, size: int | None, pretrained: bool) -> Encoder:
    """Pin an encoder. A pretrained one is built for this only once on a machine."""

    def describe() -> Encoder:
        backbone = _build(name, size, pretrained)
        identity = _identify(name, pretrained, backbone)
        return Encoder(name, pretrained, identity, backbone.width, backbone.preprocessing)

    if not (pretrained and is_published(name)):
        return describe()
    network = find_network(name)
    key = json.dumps([name, size, network.sha256(), version(network.package)])
    path = cache_folder() / "encoders" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    with suppress(InputError, KeyError, TypeError):  # absent or damaged
        stored = read_json(path)
        if stored["check"] == _checksum(stored["encoder"]):
            return Encoder.from_dict(stored["encoder"])
    encoder = describe()
    with suppress(OSError):  # the feature cache will say what is wrong with the folder
        write_json(path, {"encoder": asdict(encoder), "check": _checksum(asdict(encoder))})
    return encoder


def _checksum(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _build(name: str, size: int | None, pretrained: bool) -> Backbone:
    with seeded(0):  # untrained weights are then the same at every site and for every seed
        return build_backbone(name, size, pretrained)


def _identify(name: str, pretrained: bool, backbone: Backbone) -> str:
    if pretrained and is_published(name):
        return find_network(name).sha256()
    return hashlib.sha256((name + sha256(to_arrays(backbone.state_dict()))).encode()).hexdigest()
