"""Counterfactual views that depend on the image alone, so that they can be cached and repeated."""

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
    def predicted(self) -> range:
        """The numbers of the views that a prediction averages. View 0 is the image itself."""
        return range(int(self.hides_image), self.predict + 1)


def counterfactual_view(
    images: Tensor, number: int, texture: float, mix: Mix | None = None
) -> Tensor:
    """View `number`, from 1 up, of each image.

    An image's pixels pick its interventions from a fixed bank. Neither the batch, the seed nor the
    device has a say. Stored models rely on this: changing the bank changes their predictions.
    """
    levels = (images * 255).round().to(torch.int32).flatten(1)
    checksum = (levels * _pixel_weights(levels.shape[1], images.device)).sum(dim=1)
    rows = (checksum + number * (1 + checksum % (_INTERVENTIONS - 1))) % _INTERVENTIONS
    if mix:
        return intervene(images, dict(mix.strengths), _draws(images.device)[rows], mix.always)
    generator, bank = _bank(texture, images.device)
    with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
        return generator.intervene(images, Intervention(*(draws[rows] for draws in bank)))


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
