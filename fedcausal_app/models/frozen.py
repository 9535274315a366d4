"""A frozen encoder's description, and the backbone that replaces it with cached features."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fedcausal_app.common.arrays import sha256
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.errors import InputError
from fedcausal_app.models import is_published, reads_feature_files
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.classifier import inference_batch, to_arrays
from fedcausal_app.models.libraries import find_network, software_behind
from fedcausal_app.models.libraries.hub import at_revision, revision_of
from fedcausal_app.models.seeding import seeded
from fedcausal_app.models.views import Mix
from fedcausal_app.stored.files import cache_folder, json_sha256, read_json, write_json

_VERSION = 2  # of the cached descriptions


@dataclass(frozen=True)
class Encoder:
    """Identifies a frozen encoder by name and hash. Its weights are never sent or saved."""

    name: str
    pretrained: bool
    weights_sha256: str
    files_sha256: str  # of the configuration too
    # Features of a fixed image. With the weights' hash, they identify it under any name.
    probe: list[float]
    width: int
    preprocessing: Preprocessing
    image_tower_only: bool = False  # see `find_network`
    flops: float = 0.0  # for one image
    revision: str = ""  # ORG/NAME@COMMIT, if its files came from the hub
    depths: tuple[int, ...] = ()  # the widths that make up `width`, if it reads several depths

    @property
    def widths(self) -> tuple[int, ...]:
        """As `Backbone.widths`."""
        return self.depths or (self.width,)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        values = values | {"preprocessing": Preprocessing(**values["preprocessing"])}
        values["depths"] = tuple(values.get("depths", ()))
        return cls(**values)

    def load(self) -> Backbone:
        """Build the frozen backbone. Raises `InputError` if its weights or features changed."""
        with at_revision(self.revision):
            backbone = _build(self.name, self.preprocessing, self.pretrained, self.image_tower_only)
            weights_sha256 = _identify(self.name, self.pretrained, backbone)[0]
        if weights_sha256 != self.weights_sha256:
            raise InputError(
                f"The weights of {self.name} are not those that the run began with. "
                "Restore them, or train again."
            )
        if self.depths:
            backbone.read_depths()
        probe, expected = torch.tensor(_probe(backbone)), torch.tensor(self.probe)
        if probe.shape != expected.shape or (probe - expected).norm() > 1e-3 * expected.norm():
            raise InputError(
                f"{self.name} has the run's weights, but computes other features. "
                "Restore its configuration and its library's version, or train again."
            )
        return backbone.eval().requires_grad_(False)


class CachedBackbone(Backbone):
    """Takes the frozen encoder's features in place of images, as (image, view, feature)."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(nn.Identity(), encoder.width, encoder.preprocessing)
        self.widths = encoder.widths

    def forward(self, images: Tensor) -> Tensor:
        """The cached features of the images themselves."""
        return images[:, 0]

    def view(self, images: Tensor, number: int, texture: float, mix: Mix | None = None) -> Tensor:
        """The cached features of view `number`."""
        return images[:, number]


def chunk_size(backbone: Backbone, micro_batch: int | None) -> int:
    """How many of its inputs to predict at once. Cached features take little memory."""
    is_cached = isinstance(backbone, CachedBackbone)
    size = 1024 if is_cached else inference_batch(backbone.preprocessing.size)
    return min(size, micro_batch or size)


def describe_encoder(
    name: str,
    size: int | Preprocessing | None,
    pretrained: bool,
    *,
    image_tower_only: bool = False,
    depths: bool = False,
) -> Encoder:
    """The `Encoder` for `build_backbone`'s arguments. A pretrained one is cached on disk.

    With `depths`, it gives the features of several depths.
    """

    if reads_feature_files(name):  # which name their width, once the sites have been asked
        width, pin = int(name.split("/")[2]) if "/" in name else 1, json_sha256(name)
        return Encoder(name, False, pin, pin, [], width, Preprocessing(4))  # the least size

    def describe() -> Encoder:
        backbone = _build(name, size, pretrained, image_tower_only)
        if depths:
            backbone.read_depths()
        identity = *_identify(name, pretrained, backbone), _probe(backbone), backbone.width
        facts = backbone.preprocessing, image_tower_only, _count_flops(backbone)
        return Encoder(
            name, pretrained, *identity, *facts, depths=backbone.widths if backbone.taps else ()
        )

    if not (pretrained and is_published(name)):
        return describe()
    network = find_network(name)
    revision = "" if network.folder else revision_of(network.files())
    key = json_sha256(
        [
            _VERSION,
            name,
            str(size),
            image_tower_only,
            depths,
            network.identify(),
            software_behind(name),
        ]
    )
    path = cache_folder() / "encoders" / f"{key}.json"
    with suppress(InputError, KeyError, TypeError):  # absent or damaged
        stored = read_json(path)
        if stored["check"] == json_sha256(stored["encoder"]):
            return replace(Encoder.from_dict(stored["encoder"]), revision=revision)
    encoder = describe()
    with suppress(OSError):  # the feature cache will say what is wrong with the folder
        write_json(path, {"encoder": asdict(encoder), "check": json_sha256(asdict(encoder))})
    return replace(encoder, revision=revision)


def _build(
    name: str, size: int | Preprocessing | None, pretrained: bool, image_tower_only: bool
) -> Backbone:
    with seeded(0):  # untrained weights are then the same at every site and for every seed
        return build_backbone(name, size, pretrained, image_tower_only=image_tower_only)


def _identify(name: str, pretrained: bool, backbone: Backbone) -> tuple[str, str]:
    if pretrained and is_published(name):
        return find_network(name).identify()
    weights = sha256(to_arrays(backbone.state_dict()))
    return weights, json_sha256([name, weights])


@torch.no_grad()
def _probe(backbone: Backbone) -> list[float]:
    size = backbone.preprocessing.size
    stripes = (torch.arange(3 * size**2) % 251 / 250).view(1, 3, size, size)
    return [float(part.sum()) for part in backbone.eval()(stripes)[0].chunk(16)]


@torch.no_grad()
def _count_flops(backbone: Backbone) -> float:
    with FlopCounterMode(display=False) as counter:
        backbone.eval()(backbone.blank())
    return float(counter.get_total_flops())
