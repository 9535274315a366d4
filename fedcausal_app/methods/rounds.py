"""What a method works with in a round: `LocalRound` at a site, the rest at the server."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcausal_app.arrays import Arrays
from fedcausal_app.models.classifier import Classifier

if TYPE_CHECKING:
    from fedcausal_app.methods.fedavg import FedAvg

Shapes = dict[str, tuple[int, ...]]


class LocalRound(Protocol):
    """One site in one round. The site's runtime provides it."""

    site: str
    domain: str
    number: int
    classes: list[str]
    device: torch.device
    model: Classifier  # holds the server's weights when the round starts
    broadcast: dict[str, Tensor]  # the server's `ServerState.broadcast`
    private: dict[str, Tensor]  # empty on a first visit, saved after the last step, never sent

    @property
    def examples(self) -> int:
        """The site's training images."""
        ...

    def random(self, purpose: str) -> torch.Generator:
        """A stream on the site's device that is this site's, this round's and this purpose's."""
        ...

    def batches(self, split: str) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass over `train` or `validation`, in order and without augmentation."""
        ...

    def features(self, split: str, view: int = 0) -> tuple[Tensor, Tensor]:
        """The backbone's features of a whole split, or of one view of it, and the labels."""
        ...

    def minority(self, split: str) -> NDArray[np.bool_] | None:
        """Which of a split's images a benchmark's shortcut gets wrong, if it marks them."""
        ...

    def train(self, method: "FedAvg") -> dict[str, float]:
        """Take a round's steps with the method, and return the mean of each scalar it logged."""
        ...

    def optimizer(
        self, parameters: Iterable[Tensor], lr: float | None = None
    ) -> torch.optim.Optimizer:
        """A fresh optimiser as the settings describe it. The schedule applies to `lr` too."""
        ...

    def autocast(self) -> AbstractContextManager[object]:
        """The run's precision, for a forward pass."""
        ...

    def descend(
        self,
        loss: Tensor,
        optimizer: torch.optim.Optimizer,
        correct: Callable[[], None] | None = None,
    ) -> None:
        """One step. `correct` may change the true, unscaled gradients before it is taken."""
        ...


@dataclass(frozen=True)
class Update:
    """What a site sends after training."""

    site: str
    weights: Arrays
    examples: int
    extras: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class ServerState:
    """All that a method's server keeps between rounds. Every checkpoint holds it."""

    weights: Arrays
    broadcast: Arrays = field(default_factory=dict)  # sent to the sites beside the weights
    memory: Arrays = field(default_factory=dict)  # stays at the server


class Ask(Protocol):
    def __call__(
        self,
        sites: Iterable[str],
        question: str,
        state: ServerState,
        /,
        shapes: Shapes | None = None,
    ) -> dict[str, Arrays]:
        """An answer that does not have these `shapes`, or else most sites', is left out."""
        ...


@dataclass(frozen=True)
class ServerRound:
    """What the server knows of the round at hand."""

    number: int
    classes: list[str]
    class_counts: list[int]  # training images of each class, over all sources
    domains: dict[str, str]  # of every source; a site of unknown domain is its own
    examples: dict[str, int]  # training images of every source, sampled or not
    sampled: list[str]  # the sources that train in this round
    # Put a named question to some sources, which reply through `FedAvg.answer`.
    ask: Ask
    noise: Callable[[], float] = float  # the deviation in the last answers' sum, under privacy
