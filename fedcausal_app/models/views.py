"""Counterfactual views that depend on the image alone, so that they can be cached and repeated.

View 0 is the image. Views 1, 2, ... are for training, and change each image in a way of its own.
Views -1, -2, ... are for prediction, and change all images alike, so that nearly equal images get
nearly equal answers. In an array of an image's views, each lies at its number as an index.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedcausal_app.models.generator import Intervention, PerImageGenerator
from fedcausal_app.models.interventions import DRAWS, FAMILIES, intervene

# A prime, so that an image's views are all different.
_INTERVENTIONS = 4093


@dataclass(frozen=True)
class Mix:
    """The families of interventions that make a view, each with its strength."""

    strengths: tuple[tuple[str, float], ...]
    always: bool = False  # or else each family by its chance


@dataclass(frozen=True)
class Views:
    """How many counterfactuals of each image a method uses, and how they are made."""

    train: int = 0  # that a frozen encoder caches for training
    predict: int = 0  # that a prediction averages over
    texture: float = 0.0  # of FedUni's generator, which makes them if there is no `mix`
    mix: Mix | None = None
    with_image: bool = False  # whether a prediction from views uses the image too

    @property
    def hides_image(self) -> bool:
        """Whether predictions come from the views alone, as under `predict-views`."""
        return bool(self.predict) and not self.with_image

    @property
    def predicted(self) -> list[int]:
        """The numbers of the views that a prediction averages."""
        return [-number for number in self.stand_ins]

    @property
    def stand_ins(self) -> range:
        """As many training views, for fitting a head to what a prediction will see."""
        return range(int(self.hides_image), self.predict + 1)


def counterfactual_view(
    images: Tensor, number: int, texture: float, mix: Mix | None = None
) -> Tensor:
    """View `number` of each image. Neither the batch, the seed nor the device has a say.

    Stored models rely on the views below 0: changing them changes their predictions.
    """
    if number > 0:
        rows = _rows_by_checksum(images, number)
    elif mix:
        return _fixed_interventions(images, -number, mix)
    else:
        rows = torch.full(images.shape[:1], -number, device=images.device)
    if mix:
        return intervene(images, dict(mix.strengths), _draws(images.device)[rows], mix.always)
    generator, bank = _bank(texture, images.device)
    with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
        return generator.intervene(images, Intervention(*(draws[rows] for draws in bank)))


def _rows_by_checksum(images: Tensor, number: int) -> Tensor:
    """Each image's place in the bank of random draws."""
    levels = (images * 255).round().to(torch.int32).flatten(1)
    checksum = (levels * _pixel_weights(levels.shape[1], images.device)).sum(dim=1)
    return (checksum + number * (1 + checksum % (_INTERVENTIONS - 1))) % _INTERVENTIONS


def _fixed_interventions(images: Tensor, count: int, mix: Mix) -> Tensor:
    """The `count`th view for prediction.

    What all images get does not average out over them. So the views come in pairs with opposite
    draws, one of each pair is mirrored, and the rare families, which only spoil, are left out.
    """
    pair, is_second = divmod(count - 1, 2)
    draws = _draws(images.device)[pair] * (-1 if is_second else 1)
    strengths = {name: value for name, value in mix.strengths if FAMILIES[name].chance > 0.5}
    if "mirror" in dict(mix.strengths) and not is_second:
        strengths["mirror"] = 1.0
    return intervene(images, strengths, draws.expand(images.shape[0], -1, -1), always=True)


@lru_cache(maxsize=4)
def _pixel_weights(count: int, device: torch.device) -> Tensor:
    weights = np.random.RandomState(0).randint(1, 2**20, count, dtype=np.int32)
    return torch.from_numpy(weights).to(device)


@lru_cache(maxsize=4)
def _draws(device: torch.device) -> Tensor:
    draws = np.random.RandomState(0).uniform(-1, 1, (_INTERVENTIONS, len(FAMILIES), DRAWS))
    return torch.from_numpy(draws).float().to(device)


@lru_cache(maxsize=4)
def _bank(texture: float, device: torch.device) -> tuple[PerImageGenerator, Intervention]:
    generator = PerImageGenerator(texture)
    random = np.random.RandomState(0)  # unlike newer generators, it is the same in every NumPy

    def normal(like: Tensor) -> Tensor:
        return torch.from_numpy(random.standard_normal((_INTERVENTIONS, *like.shape))).float()

    def uniform() -> Tensor:
        return torch.from_numpy(random.random_sample(_INTERVENTIONS)).float()

    bank = Intervention(
        normal(generator.encode),
        uniform(),
        torch.zeros(_INTERVENTIONS, 1, 1, 1),
        normal(generator.scale),
        normal(generator.shift),
        normal(generator.decode),
        uniform(),
    )
    return generator.to(device), Intervention(*(draws.to(device) for draws in bank))
