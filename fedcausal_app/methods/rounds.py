"""What a method works with in a round: `LocalRound` at a site, the rest at the server."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.views import Views

Shapes = dict[str, tuple[int, ...]]


class LocalRound(Protocol):
    """The `local` argument of a method's hooks: one site in one round."""

    site: str
    domain: str
    number: int  # of the round, from 1
    classes: list[str]
    device: torch.device
    model: Classifier  # holds the server's weights when the round starts
    broadcast: dict[str, Tensor]  # the server's `ServerState.broadcast`
    views: Views  # that `features` gives
    least_images: int  # that a sum may describe. Above 1 where the server sees a real site's own
    private: dict[str, Tensor]  # empty on a first visit, saved after the last step, never sent

    @property
    def examples(self) -> int:
        """The number of the site's training images or cases."""

    def random(self, purpose: str) -> torch.Generator:
        """A generator on the site's device, seeded by the run, site, round and `purpose`."""

    def batches(self, split: str) -> Iterator[tuple[Tensor, Tensor]]:
        """The (images, labels) of `train` or `validation`, in order and without augmentation."""

    def features(self, split: str, view: int = 0) -> tuple[Tensor, Tensor]:
        """The backbone's features of a whole split, and the labels.

        View 0 is the images themselves, and 1, 2, ... are fixed counterfactuals of them.
        """

    def sample(self, most: int) -> "LocalRound":
        """The same round on at most `most` images of each split, with classes equally common."""

    def minority(self, split: str) -> NDArray[np.bool_] | None:
        """Which of a split's images a benchmark's shortcut gets wrong, if it marks them."""

    def train(self, method: Any) -> dict[str, float]:
        """Run a `FedAvg`'s `start` and a round of its steps. Returns each logged scalar's mean."""

    def optimizer(
        self, parameters: Iterable[Tensor], lr: float | None = None
    ) -> torch.optim.Optimizer:
        """A fresh optimiser as the settings describe it. The schedule applies to `lr` too."""

    def text_autocast(self) -> AbstractContextManager[object]:
        """The context for a pass through a text tower."""

    def autocast(self) -> AbstractContextManager[object]:
        """A context for forward passes, in the run's precision."""

    def descend(
        self,
        loss: Tensor,
        optimizer: torch.optim.Optimizer,
        correct: Callable[[], None] | None = None,
    ) -> None:
        """Backpropagate `loss` and step `optimizer`, with loss scaling and micro-batches handled.

        `correct` is called before the step, and may change the unscaled gradients.
        """


@dataclass(frozen=True)
class Update:
    """What a site sends after training. `weights` is its whole model's `state_dict`."""

    site: str
    weights: Arrays
    examples: int  # the site's training images
    extras: Arrays = field(default_factory=dict)  # what `FedAvg.finish` returned


@dataclass(frozen=True)
class ServerState:
    """All that a method's server keeps between rounds. Every checkpoint holds it."""

    weights: Arrays
    broadcast: Arrays = field(default_factory=dict)  # sent to the sites beside the weights
    memory: Arrays = field(default_factory=dict)  # stays at the server


class Ask(Protocol):
    """The type of `server.ask`, which puts a named question to some source sites.

    Each gets the state's weights and broadcast, with its `own` arrays added to that, and replies
    through `FedAvg.answer`.
    """

    def __call__(
        self,
        sites: Iterable[str],
        question: str,
        state: ServerState,
        /,
        shapes: Shapes | None = None,
        own: Mapping[str, Arrays] | None = None,
    ) -> dict[str, Arrays]:
        """The answers by site, less any whose shapes are not the given `shapes`."""


@dataclass(frozen=True)
class ServerRound:
    """The `server` argument of a method's hooks: what the server knows of this round."""

    number: int  # 0 in `begin`
    classes: list[str]
    class_counts: list[int]  # training images of each class, over all sources
    domains: dict[str, str]  # of every source; a site of unknown domain is its own
    examples: dict[str, int]  # training images of every source, sampled or not
    sampled: list[str]  # the sources that train in this round
    ask: Ask
    widths: tuple[int, ...] = ()  # the backbone's. Empty if the sites bring their own
    noise: Callable[[], float] = lambda: 0.0  # the noise multiplier of the last answers' sum
