"""Backbones by name. Each maps pixels in [0, 1] to one feature vector an image."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.models import small
from fedcausal_app.models.depths import find_taps, read_taps
from fedcausal_app.models.libraries import find_network
from fedcausal_app.models.views import Mix, counterfactual_view

_SMALL_SIZE = 32


def standardise(features: Tensor) -> Tensor:
    """Scale each feature vector so that its coordinates have a mean square of 1."""
    return normalize(features.float()) * math.sqrt(features.shape[1])


class Backbone(nn.Module):
    """A network with its input normalisation. It maps images in [0, 1] to `width` features.

    These are the network's own output, unless `read_depths` has added those of inner blocks.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, width: int, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network = network
        self.width = width
        self.taps: list[str] = []  # the inner blocks that it reads
        self.widths: tuple[int, ...] = (width,)  # of the network's own output, and of each tap's
        self.preprocessing = preprocessing
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Features as (image, width), from images as (image, 3, size, size)."""
        if self.preprocessing.bgr:
            images = images.flip(1)
        depths = read_taps(self.network, self.taps, (images - self.mean) / self.std)
        return torch.cat(list(map(standardise, depths)), dim=1) if self.taps else depths[0]

    @torch.no_grad()
    def read_depths(self) -> None:
        """From now on, join the standardised features of several depths."""
        taps = find_taps(self.network.eval(), self.blank())
        self.taps, self.widths = list(taps), (self.widths[0], *taps.values())
        self.width = sum(self.widths)

    def blank(self) -> Tensor:
        """A batch of one black image."""
        return self.mean.new_zeros(1, 3, self.preprocessing.size, self.preprocessing.size)

    def view(self, images: Tensor, number: int, texture: float, mix: Mix | None = None) -> Tensor:
        """The features of each image's counterfactual `number`. View 0 is the image itself."""
        if images.ndim == 5:  # they were made beforehand
            images = images[:, number]
        elif number:
            images = counterfactual_view(images, number, texture, mix)
        features: Tensor = self(images)
        return features


def build_backbone(
    name: str,
    size: int | Preprocessing | None = None,
    pretrained: bool = False,
    *,
    image_tower_only: bool = False,
) -> Backbone:
    """The backbone `name`, with its published weights if `pretrained`.

    `size` is the images' side in pixels, or `None` for the backbone's own. A whole `Preprocessing`,
    as a stored model has, replaces the library's. `find_network` explains `image_tower_only`.
    """
    stored, side = (size, size.size) if isinstance(size, Preprocessing) else (None, size)
    if name in small.NETWORKS:
        side = side or _SMALL_SIZE
        return Backbone(*small.NETWORKS[name](side), stored or Preprocessing(side))
    published = find_network(name, image_tower_only=image_tower_only)
    with published.building():
        network = published.build(side, pretrained)
        preprocessing = stored or published.recipe.preprocessing or published.preprocessing(network)
    side = side or preprocessing.size
    return Backbone(network, _measure_width(name, network, side), replace(preprocessing, size=side))


def _measure_width(name: str, network: nn.Module, size: int) -> int:
    try:
        with torch.no_grad():
            return int(network.eval()(torch.zeros(1, 3, size, size)).numel())
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise InputError(
            f"{name} cannot take images of {size} px ({one_line(error)}). Change 'image-size'."
        ) from error
